import itertools

import pytest

from gpusched.placement import gpus
from gpusched.placement.catalogue import MODELS

SPELLINGS = {
    "RTX 4090": ["4090", "rtx4090", "RTX_4090", "NVIDIA GeForce RTX 4090", " rtx-4090 24GB"],
    "RTX 4090D": ["NVIDIA GeForce RTX 4090 D"],
    "RTX 4080 SUPER": ["RTX 4080S"],
    "RTX 4070 Ti SUPER": ["RTX 4070S Ti"],
    "RTX A6000": ["A6000", "RTX_A6000"],
    "RTX 6000 Ada": ["RTX6000Ada", "NVIDIA RTX 6000 Ada Generation"],
    "Quadro RTX 6000": ["RTX6000", "Q RTX 6000"],
    "RTX PRO 6000": ["RTXPro6000", "nvidia-rtx-pro-6000"],
    "RTX PRO 6000 WS": ["NVIDIA RTX PRO 6000 Blackwell Workstation Edition"],
    "RTX PRO 6000 Server": ["RTX PRO 6000 S", "NVIDIA RTX PRO 6000 Blackwell Server Edition"],
    "T4": ["nvidia-tesla-t4", "Tesla T4"],
    "V100 32GB": ["V100_32G"],
    "V100 16GB SXM": ["Tesla V100-SXM2-16GB"],
    "A100 80GB": ["nvidia-a100-80gb", "A100_80G"],
    "A100 40GB SXM": ["A100SXM440GB", "A100 SXM 40GB"],
    "A100 80GB SXM": ["NVIDIA A100-SXM4-80GB", "A100_80GB_SXM4"],
    "A100 80GB PCIe": ["NVIDIA A100 80GB PCIe"],
    "H100 SXM": ["H100_SXM", "NVIDIA H100 80GB HBM3", "H100_80GB_SXM5", "nvidia-h100-mega-80gb"],
    "H100 NVL": ["H100_nvl"],
    "H200": ["H200_141GB", "H200 SXM"],
    "GH200": ["GH200_96GB", "NVIDIA GH200 480GB"],
    "MI300X": ["AMD Instinct MI300X OAM"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_card_agree(name):
    for spelling in SPELLINGS[name]:
        assert gpus.canonical(spelling) == name
        assert gpus.matches(name, spelling) and gpus.matches(spelling, name)


def test_no_model_is_taken_for_another():
    for one, other in itertools.product(MODELS, repeat=2):
        assert gpus.matches(one.name, other.name) == (one is other), (one, other)


@pytest.mark.parametrize(
    ("wanted", "advertised", "vram_gb", "fits"),
    [
        ("A100", "A100 SXM4", 40, True),
        ("A100", "NVIDIA A100 80GB PCIe", None, True),
        ("A100 80GB", "A100 SXM4", 81.92, True),
        ("A100 80GB", "A100 SXM4", 40.96, False),
        ("A100 80GB", "A100 SXM4", None, False),
        ("A100 SXM", "A100 PCIE", 80, False),
        ("H100 80GB", "H100 NVL", None, False),
        ("4090 48GB", "RTX 4090", 49.1, True),
        ("4090", "RTX 4090 Laptop GPU", 16, False),
        ("zeta 9", "NVIDIA Zeta_9", 64, True),
        ("zeta 9", "Zeta 90", 64, False),
    ],
)
def test_size_and_form_bind_only_when_named(wanted, advertised, vram_gb, fits):
    assert gpus.matches(wanted, advertised, vram_gb) == fits


def test_the_canonical_name_matches_what_the_card_matches():
    names = [*SPELLINGS, *itertools.chain(*SPELLINGS.values()), "A100", "H100 94GB", "Zeta_9"]
    for advertised, vram_gb in itertools.product(names, [None, 0, 10, 22.5, 40.96, 79.6, 93.6]):
        name = gpus.canonical(advertised, vram_gb)
        for wanted in names:
            assert gpus.matches(wanted, name) == gpus.matches(wanted, advertised, vram_gb)


@pytest.mark.parametrize(
    ("name", "reported", "nominal"),
    [("L4", 22.5, 24), ("RTX 5090", 32.607, 32), ("T4", None, 16), ("Zeta", 15.7, 16)],
)
def test_nominal_memory(name, reported, nominal):
    assert gpus.nominal_vram_gb(name, reported) == nominal


def test_a_misspelt_name_gets_a_suggestion():
    assert gpus.is_known("rtx4090") and not gpus.is_known("RXT 4090")
    assert gpus.suggest("RXT 4090", []) == "RTX 4090"
    assert gpus.suggest("zetta 9", ["Zeta 9"]) == "Zeta 9"
    assert gpus.suggest("banana", []) is None


def test_other_makers_are_told_from_nvidia():
    others = ["MI250", "MI300X", "MI325X", "MI355X", "Gaudi2", "Gaudi3"]
    assert [model.name for model in MODELS if not gpus.is_nvidia(model.name)] == others
    assert not any(map(gpus.is_nvidia, ["AMD Instinct MI210", "RX_7900XTX", "Arc A770"]))
