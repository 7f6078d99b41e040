"""The GPU models that we know, with their nominal memory and compute capability."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    capability: float | None  # None for other makers than NVIDIA
    sizes_gb: tuple[int, ...]
    aliases: tuple[str, ...] = ()  # beyond case, spacing, the maker and a leading RTX or GTX
    usual_form: str | None = None  # the form that is meant when a provider names none
    cpu_arch: str = "amd64"  # of the machines that it is sold in


def _family(
    prefix: str, capability: float | None, sizes: dict[str, int | tuple[int, ...]]
) -> list[Model]:
    return [
        Model(prefix + name, capability, (size,) if isinstance(size, int) else size)
        for name, size in sizes.items()
    ]


# fmt: off
MODELS = (
    *_family("GTX ", 5.2, {"970": 4, "980": 4, "980 Ti": 6}),
    *_family("GTX ", 6.1, {
        "1050 Ti": 4, "1060": (3, 6), "1070": 8, "1070 Ti": 8, "1080": 8, "1080 Ti": 11,
    }),
    *_family("GTX ", 7.5, {"1650": 4, "1660": 6, "1660 SUPER": 6, "1660 Ti": 6}),
    *_family("RTX ", 7.5, {
        "2060": (6, 12), "2060 SUPER": 8, "2070": 8, "2070 SUPER": 8, "2080": 8,
        "2080 SUPER": 8, "2080 Ti": 11,
    }),
    *_family("RTX ", 8.6, {
        "3050": (6, 8), "3060": (8, 12), "3060 Ti": 8, "3070": 8, "3070 Ti": 8, "3080": (10, 12),
        "3080 Ti": 12, "3090": 24, "3090 Ti": 24,
        "A2000": (6, 12), "A4000": 16, "A4500": 20, "A5000": 24, "A5500": 24, "A6000": 48,
    }),
    *_family("RTX ", 8.9, {
        "4060": 8, "4060 Ti": (8, 16), "4070": 12, "4070 SUPER": 12, "4070 Ti": 12, "4080": 16,
        "4080 SUPER": 16, "4090": 24, "4090D": 24,
        "2000 Ada": 16, "4000 Ada": 20, "4000 SFF Ada": 20, "4500 Ada": 24, "5000 Ada": 32,
        "5880 Ada": 48, "6000 Ada": 48,
    }),
    Model("RTX 4070 Ti SUPER", 8.9, (16,), ("RTX 4070S Ti",)),
    *_family("RTX ", 12.0, {
        "5050": 8, "5060": 8, "5060 Ti": (8, 16), "5070": 12, "5070 Ti": 16, "5080": 16,
        "5090": 32, "5090D": 32,
        "PRO 2000": 16, "PRO 4000": 24, "PRO 4500": 32, "PRO 5000": (48, 72), "PRO 6000": 96,
    }),
    *(
        Model(f"Quadro RTX {number}", 7.5, (size,), (f"RTX {number}", f"Q RTX {number}"))
        for number, size in ((4000, 8), (5000, 16), (6000, 24), (8000, 48))
    ),
    *_family("Quadro ", 6.1, {"P2000": 5, "P4000": 8, "P5000": 16, "P6000": 24}),
    *_family("", 3.7, {"K80": 12}),
    *_family("", 5.2, {"M40": (12, 24), "M60": 8}),
    *_family("", 6.0, {"P100": (12, 16)}),
    *_family("", 6.1, {"Titan Xp": 12, "P4": 8, "P40": 24}),
    *_family("", 7.0, {"Titan V": 12, "V100": (16, 32), "V100S": 32}),
    *_family("", 7.5, {"Titan RTX": 24, "T4": 16}),
    *_family("", 8.0, {"A30": 24, "A100": (40, 80), "A800": (40, 80)}),
    *_family("", 8.6, {"CMP 90HX": 10, "A2": 16, "A10": 24, "A10G": 24, "A16": 16, "A40": 48}),
    *_family("", 8.9, {"L4": 24, "L20": 48, "L40": 48, "L40S": 48}),
    *_family("", 9.0, {"H20": 96, "H100": 80, "H800": 80}),
    Model("H200", 9.0, (141,), usual_form="SXM"),
    Model("B200", 10.0, (180,), ("B200 192GB",), usual_form="SXM"),
    Model("B300", 10.3, (288,), ("B300 SXM6 AC",), usual_form="SXM"),
    Model("GH200", 9.0, (96,), ("GH200 480GB",), cpu_arch="arm64"),  # 480 GB is the CPU's memory
    Model("GB10", 12.1, (128,), cpu_arch="arm64"),
    Model("GB200", 10.0, (186,), cpu_arch="arm64"),
    Model("GB300", 10.3, (288,), cpu_arch="arm64"),
    *_family("", None, {
        "MI250": 128, "MI300X": 192, "MI325X": 256, "MI355X": 288, "Gaudi2": 96, "Gaudi3": 128,
    }),
)
# fmt: on

SIZES_BY_FORM = {("H100", "NVL"): (94,)}
COMMON_SIZES_GB = (2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192)
