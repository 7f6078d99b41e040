"""What the converters share: the job being built, and a table that misses no key."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.units import shown

T = TypeVar("T")

MOUNTS_FOLDER = "mounts"
ALIKE_NODES = "all nodes of a job are alike in gpusched, so it cannot run this one"
_MARKETS = {"vastai": "vast"} | {
    name: name for name in ("aws", "gcp", "runpod", "shadeform", "vast")
}
_TURNED_OFF = ("false", "no", "off", "none", "")


@dataclass
class Conversion:
    fields: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set(self, **values: Any) -> None:
        """Leaves out what is None or empty."""
        self.fields |= {k: v for k, v in values.items() if v is not None and v not in ([], {})}

    def add(self, name: str, item: Any) -> None:
        self.fields.setdefault(name, []).append(item)

    def need_secret(self, name: str) -> None:
        self.add("secrets", name)
        self.notes.append(
            f"{name}: is a secret; set GPUSCHED_SECRET_{name}, use `gpusched secrets set`,"
            f" or pass --env {name}=VALUE"
        )

    def place(self, target: str, workdir: str | None) -> str:
        """The path in the working folder at which the job finds `target`.

        `workdir` is the other tool's name for the working folder.
        """
        path = posixpath.normpath(target)
        if workdir and f"{path}/".startswith(f"{workdir}/"):
            return posixpath.relpath(path, workdir)
        if not path.startswith(("/", "~/")):
            return f.inside(path)
        inside = posixpath.join(MOUNTS_FOLDER, re.sub("^~", "home", path).lstrip("/"))
        self.mount(path, inside)
        return inside

    def mount(self, outside: str, inside: str) -> None:
        self.fields.setdefault("mounts", {})[outside] = inside

    def add_input(self, src: str, dst: str, **more: Any) -> None:
        src = src if "://" in src else os.path.expanduser(posixpath.normpath(src))
        self.add("inputs", src if src == dst and not more else {"src": src, "dst": dst, **more})

    def set_providers(self, where: str, clouds: Iterable[str]) -> None:
        """With no market among them, the names stay, so that the job cannot go elsewhere."""
        names = list(dict.fromkeys(name.lower() for name in clouds))
        markets = [_MARKETS[name] for name in names if name in _MARKETS]
        self.set(providers=markets or names)
        if others := ", ".join(name for name in names if name not in _MARKETS):
            outcome = "it is left out" if markets else "pass --providers to choose another"
            self.notes.append(f"{where}: gpusched has no market {others}, so {outcome}")

    def set_disk(self, size_gb: float | None, default_gb: int) -> None:
        self.set(disk_gb=size_gb or default_gb)
        if not size_gb:
            self.notes.append(
                f"disk_gb: is {default_gb}, the format's default; pass --disk-gb to pay for less"
            )


class Table:
    """Hands out each key once. `finish` accounts for those that are left."""

    def __init__(self, given: object, path: str, notes: list[str]) -> None:
        if not isinstance(given, Mapping | None):
            raise InputError(f"{path or 'a task'}: expected a table, not {shown(given)}")
        self._left = {key: value for key, value in (given or {}).items() if value is not None}
        self._prefix, self._notes = f"{path}." if path else "", notes

    def take(self, key: str, read: Callable[[Any], T]) -> T | None:
        if key not in self._left:
            return None
        try:
            return read(self._left.pop(key))
        except InputError as error:
            raise InputError(f"{self._prefix}{key}: {error}") from None

    def raw(self, key: str) -> Any:
        return self._left.pop(key, None)

    def table(self, key: str) -> "Table":
        return Table(self.raw(key), self._prefix + key, self._notes)

    def note(self, key: str, text: str) -> None:
        self._notes.append(f"{self._prefix}{key}: {text}")

    def finish(self, ignored: Mapping[str, str] = {}, refused: Mapping[str, str] = {}) -> None:
        """Both give the reason for each key. A key that is in neither is refused as unknown."""
        for key, value in self._left.items():
            if key not in ignored and key not in refused:
                raise InputError(
                    f"{self._prefix}{key if key.isidentifier() else shown(key)}: unknown field;"
                    " take it out, and give gpusched's own fields as flags"
                )
            if not value or str(value).lower() in _TURNED_OFF:
                continue
            if key in refused:
                raise InputError(f"{self._prefix}{key}: {refused[key]}")
            self.note(key, f"is ignored, since {ignored[key]}")


def boolean(value: object) -> bool:
    word = f.text(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise InputError(f"expected true or false, not {shown(value)}")
    return word not in _TURNED_OFF


def texts(value: object) -> list[str]:
    return [f.text(item) for item in f.listed(value)]


def node_count(value: object) -> int | None:
    """None for one, which is the default."""
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text := f.text(value).strip()):
        raise InputError(f"expected a number of nodes, not {shown(value)}")
    return int(text) if text != "1" else None


def install_uv(*scripts: str) -> list[str]:
    """The other tools' default images have uv, and ours does not."""
    uses_it = any(re.search(r"(?<![\w/.-])uvx? ", script) for script in scripts)
    return ["command -v uv >/dev/null || pip install -q uv"] * uses_it
