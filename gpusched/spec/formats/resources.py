"""Sizes, ranges and GPUs, as SkyPilot, dstack and Slurm write them."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.units import parse_number, shown

_SIZE = re.compile(r"([\d.]+) ?(?:([kmgt])i?b?)?", re.I | re.A)
_GB_IN = {"k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10}
_VENDORS = ("nvidia", "amd", "intel")


def tidy(value: float) -> float:
    """Whole numbers print without a point."""
    return int(value) if value == int(value) else value


def number(value: object) -> float:
    return tidy(parse_number(value))


def gigabytes(value: object, bare_unit: str = "g") -> float:
    found = _SIZE.fullmatch(f.text(value).strip())
    if not found:
        raise InputError(f"expected a size such as 16GB, not {shown(value)}")
    return tidy(parse_number(found[1]) * _GB_IN[(found[2] or bare_unit).lower()])


def lower_bound(
    value: object, read: Callable[[str], float], name: str, notes: list[str]
) -> float | None:
    """Of `4`, `4+`, `4..`, `4..8` or `{min: 4, max: 8}`. An upper bound gets a note."""
    if isinstance(value, Mapping) and set(value) <= {"min", "max"}:
        value = "..".join(f.text(value.get(end) or "") for end in ("min", "max"))
    low, _, high = map(str.strip, f.text(value).strip().removesuffix("+").partition(".."))
    if high:
        read(high)
        notes.append(f"{name}: its upper bound is ignored; max_price limits what is rented")
    return read(low) if low or not high else None


@dataclass
class Gpus:
    names: list[str] = field(default_factory=list)
    count: float | None = None
    memory_gb: float | None = None
    vendor: str = "nvidia"

    def job_fields(self) -> dict[str, Any]:
        if self.vendor in ("google", "tpu") or any(n.lower().startswith("tpu") for n in self.names):
            raise InputError("gpusched rents no TPUs")
        if self.vendor != "nvidia" and not self.names:
            raise InputError(f"gpusched cannot ask for any {self.vendor} card; name the model")
        count = 1 if self.count is None else math.ceil(self.count)
        return {"gpu": self.names * bool(count), "gpu_count": count, "min_vram_gb": self.memory_gb}


def gpus(value: object, name: str, notes: list[str]) -> Gpus:
    """Parts in any order, with colons between: a vendor, names, memory with a unit, a count."""
    parts: dict[str, Any] = {}
    for word in map(str.strip, f.text(value).split(":")):
        part: tuple[str, Any]
        if word.lower() in (*_VENDORS, "google", "tpu"):
            part = "vendor", word.lower()
        elif re.fullmatch(r"[\d.]+\+?", word):
            part = "count", lower_bound(word, number, name, notes)
        elif re.fullmatch(r"(?:[\d. ]+[mgt]i?b?|\.\.)+\+?", word, re.I):
            part = "memory_gb", lower_bound(word, gigabytes, name, notes)
        else:
            part = "names", [each.strip() for each in word.split(",")]
        if not word or part[0] in parts:
            raise InputError(f"expected GPUs such as A100:8 or 80GB:2, not {shown(value)}")
        parts[part[0]] = part[1]
    return Gpus(**parts)
