"""The GPU models that we know, with their nominal memory."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    sizes_gb: tuple[int, ...]
    aliases: tuple[str, ...] = ()  # beyond case, spacing, the maker and a leading RTX or GTX
    usual_form: str | None = None  # the form that is meant when a provider names none


def _family(prefix: str, sizes: dict[str, int | tuple[int, ...]]) -> list[Model]:
    return [
        Model(prefix + name, (size,) if isinstance(size, int) else size)
        for name, size in sizes.items()
    ]


# fmt: off
MODELS = (
    *_family("GTX ", {
        "1050 Ti": 4, "1060": (3, 6), "1070": 8, "1070 Ti": 8, "1080": 8, "1080 Ti": 11,
        "1650": 4, "1660": 6, "1660 SUPER": 6, "1660 Ti": 6,
    }),
    *_family("RTX ", {
        "2060": (6, 12), "2060 SUPER": 8, "2070": 8, "2070 SUPER": 8, "2080": 8,
        "2080 SUPER": 8, "2080 Ti": 11,
        "3050": (6, 8), "3060": (8, 12), "3060 Ti": 8, "3070": 8, "3070 Ti": 8, "3080": (10, 12),
        "3080 Ti": 12, "3090": 24, "3090 Ti": 24,
        "4060": 8, "4060 Ti": (8, 16), "4070": 12, "4070 SUPER": 12, "4070 Ti": 12, "4080": 16,
        "4080 SUPER": 16, "4090": 24, "4090D": 24,
        "5050": 8, "5060": 8, "5060 Ti": (8, 16), "5070": 12, "5070 Ti": 16, "5080": 16,
        "5090": 32, "5090D": 32,
        "A2000": (6, 12), "A4000": 16, "A4500": 20, "A5000": 24, "A5500": 24, "A6000": 48,
        "2000 Ada": 16, "4000 Ada": 20, "4000 SFF Ada": 20, "4500 Ada": 24, "5000 Ada": 32,
        "5880 Ada": 48, "6000 Ada": 48,
        "PRO 2000": 16, "PRO 4000": 24, "PRO 4500": 32, "PRO 5000": (48, 72), "PRO 6000": 96,
    }),
    Model("RTX 4070 Ti SUPER", (16,), ("RTX 4070S Ti",)),
    *(
        Model(f"Quadro RTX {number}", (size,), (f"RTX {number}", f"Q RTX {number}"))
        for number, size in ((4000, 8), (5000, 16), (6000, 24), (8000, 48))
    ),
    *_family("Quadro ", {"P2000": 5, "P4000": 8, "P5000": 16, "P6000": 24}),
    *_family("", {
        "Titan Xp": 12, "Titan V": 12, "Titan RTX": 24, "CMP 90HX": 10,
        "K80": 12, "P4": 8, "P40": 24, "P100": (12, 16), "V100": (16, 32), "V100S": 32, "T4": 16,
        "A2": 16, "A10": 24, "A10G": 24, "A16": 16, "A30": 24, "A40": 48,
        "A100": (40, 80), "A800": (40, 80), "L4": 24, "L20": 48, "L40": 48, "L40S": 48,
        "H20": 96, "H100": 80, "H800": 80, "GB200": 186,
        "MI250": 128, "MI300X": 192, "MI325X": 256, "MI355X": 288, "Gaudi2": 96, "Gaudi3": 128,
    }),
    Model("GH200", (96,), ("GH200 480GB",)),  # 480 GB is the processor's memory
    Model("H200", (141,), usual_form="SXM"),
    Model("B200", (180,), ("B200 192GB",), usual_form="SXM"),
    Model("B300", (288,), ("B300 SXM6 AC",), usual_form="SXM"),
)
# fmt: on

SIZES_BY_FORM = {("H100", "NVL"): (94,)}
COMMON_SIZES_GB = (2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192)
