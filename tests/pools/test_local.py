import os
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from gpusched.errors import InputError
from gpusched.providers.base import OfferUnavailable
from gpusched.providers.local import adapter as local
from gpusched.providers.local import nvml
from gpusched.providers.local.adapter import Local, slot_offers
from gpusched.services import batches

GIB = 2**30


def card(name, gib):
    return SimpleNamespace(name=name, total=gib * GIB, used=GIB // 2, pids=[])


@pytest.fixture
def cards(monkeypatch):
    """The driver's answers, for a machine with two GPUs."""
    cards = [card("NVIDIA H100 80GB HBM3", 79.6), card("NVIDIA L4", 22.4)]
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: f"GPU-{cards.index(card)}a",
        "nvmlDeviceGetMemoryInfo": lambda card: card,
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid) for pid in card.pids
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml.gpus.cache_clear()
    yield cards
    nvml.gpus.cache_clear()


@pytest.fixture
def auto(bench):
    return Local("box", ["auto"], bench.root)


def offered(provider):
    return [offer.details["slot"] for offer in provider.offers([]).offers]


def claims(*slots):
    return [offer.claims for offer in slot_offers("box", slots)]


def test_each_use_of_a_device_is_a_claim_that_other_lists_share():
    assert claims("0", "1", "0", "1") == [("box:0#1",), ("box:1#1",), ("box:0#2",), ("box:1#2",)]
    assert claims("1,0") == [("box:1#1", "box:0#1")]
    assert claims("", "") == [("box:cpu#1",), ("box:cpu#2",)]
    offers = slot_offers("box", ["0,1", "0", ""])
    assert [offer.gpu_count for offer in offers] == [2, 1, 0]
    assert {offer.worker_host for offer in offers} == {"box"}


@pytest.mark.parametrize("slot", ["-1", "00", "0,", "0,0", "0 1", "cuda:0", "auto", "0\n", "../0"])
def test_a_bad_slot_is_refused(slot, tmp_path):
    with pytest.raises(InputError, match="not a GPU slot"):
        Local("box", ["1", slot], tmp_path)


def test_too_many_slots_are_refused():
    with pytest.raises(InputError, match="at most 1000"):
        slot_offers("box", ["0"] * 1001)


@pytest.mark.parametrize(("slot", "seen"), [("2,3", b"2,3 PCI_BUS_ID\n"), ("", b"unset unset\n")])
def test_any_instance_runs_a_job_on_any_slot(bench, slot, seen):
    command = "echo ${CUDA_VISIBLE_DEVICES-unset} ${CUDA_DEVICE_ORDER-unset}"
    look = bench.run(Local("box", [], bench.root), command, slot_offers("box", [slot])[0])
    assert look.log == seen


def test_detection_gives_names_and_memory(cards, auto):
    found = [(offer.gpu, offer.vram_gb) for offer in auto.offers([]).offers]
    assert found == [("NVIDIA H100 80GB HBM3", 80), ("NVIDIA L4", 22)]


@pytest.mark.parametrize(
    ("visible", "slots"),
    [
        ("2,3", ["2", "3"]),
        ("GPU-3a, GPU-1", ["3", "1"]),
        ("1,-1,2", ["1"]),
        ("", []),
        ("GPU-", []),
    ],
)
def test_detection_keeps_to_the_visible_gpus(cards, auto, monkeypatch, visible, slots):
    cards += [card("NVIDIA A10", 24), card("NVIDIA T4", 16)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert offered(auto) == slots
    assert slots or "CUDA_VISIBLE_DEVICES" in auto.offers([]).notes[0]


def test_a_batch_on_detected_slots_gets_the_visible_gpus_only(cards, make_stack, monkeypatch):
    cards += [card("NVIDIA A10", 24), card("NVIDIA T4", 16)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    stack = make_stack()
    submission = batches.batch(stack.client._runtime, ["true"], None, stack.work, {})
    assert submission.origin.slots == ("2", "3")


def test_given_slots_are_named_and_taken_even_when_busy(cards, bench):
    cards[0].pids = [os.getpid()]
    provider = Local("box", ["0", "GPU-1a", "0,1", "7"], bench.root)
    offers = provider.offers([]).offers
    assert [offer.gpu for offer in offers] == ["NVIDIA H100 80GB HBM3", "NVIDIA L4", None, None]
    assert [offer.vram_gb for offer in offers] == [80, 22, 22, None]
    assert provider.quote(offers[0]) == offers[0]


def test_without_a_driver_given_slots_work_and_auto_says_why(cards, auto, bench, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert offered(Local("box", ["0"], bench.root)) == ["0"]
    scan = auto.offers([])
    assert not scan.offers
    assert "Library Not Found" in scan.notes[0]


def test_a_gpu_that_another_program_takes_is_left_alone(cards, auto, bench):
    offer = auto.offers([]).offers[0]
    cards[0].pids = [os.getpid()]
    assert offered(auto) == ["1"]
    assert auto.offers([]).notes == ["GPU 0 is in use by another program"]
    assert local.busy_gpus() == {"0"}
    with pytest.raises(OfferUnavailable, match="GPU 0"):
        auto.quote(offer)
    with pytest.raises(OfferUnavailable, match="GPU 0"):
        bench.buy(auto, offer)


def test_programs_that_a_container_hides_count_too(cards, auto):
    with subprocess.Popen(["true"]) as unseen:
        cards[0].pids = [unseen.pid]
    cards[1].used = 10 * GIB
    assert offered(auto) == []


def test_our_own_job_does_not_count_even_just_after_its_end(cards, auto, bench, monkeypatch):
    held = bench.buy(auto)
    _, sleeper = bench.sleep(held)
    ours = cards[0].pids = [sleeper.processes()[0].pid]
    assert offered(auto) == ["0", "1"]
    assert offered(Local("box", ["auto"], bench.folder / "another installation")) == ["1"]

    held.end()
    assert offered(auto) == ["0", "1"]
    cards[0].pids = [*ours, os.getpid()]
    assert offered(auto) == ["1"]
    cards[0].pids = ours
    monkeypatch.setattr(local, "LINGER_S", 0)
    assert offered(auto) == ["1"]
