"""One reading of GPU names, across providers, nvidia-smi and what users type."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gpusched.placement.catalogue import COMMON_SIZES_GB, MODELS, SIZES_BY_FORM, Model

_NOISE = re.compile(
    "nvidia|geforce|tesla|amd|radeon|instinct|intel|blackwell|generation|edition|graphics|lhr|oam"
)
_OTHER_MAKERS = re.compile(r"(?i)amd|radeon|instinct|intel|gaudi|^(mi|rx|arc)[ _-]?[ab]?\d")
_FORMS = {
    r"sxm(?:[2-6](?!\dg))?|mega": "SXM",  # in SXM440GB the first 4 is the socket's
    "pcie": "PCIe",
    "nvl": "NVL",
    "maxq(?:workstation)?": "Max-Q",
    "workstation|ws|wk": "WS",
    "server|se|s": "Server",
}
_FORM = "|".join(_FORMS)
_SUFFIX = re.compile(rf"({_FORM})?(?:([1-9]\d{{0,2}})g(?:i?b)?)?({_FORM})?(hbm\de?)?")
_PRO_FORMS = ("Max-Q", "WS", "Server")


class _Card(NamedTuple):
    key: str  # equal for cards of one model, known or not
    model: Model | None = None
    form: str | None = None
    size_gb: int | None = None


def _squash(name: str) -> str:
    return _NOISE.sub("", re.sub(r"[\W_]", "", name.lower()))


def _spellings(model: Model) -> Iterable[str]:
    for name in (model.name, *model.aliases):
        short = re.sub("^(RTX|GTX|Quadro) (?!RTX)", "", name)
        for spelling in (name, short):
            yield _squash(spelling)
            yield _squash(spelling.replace("SUPER", "S"))


_BY_SPELLING = {spelling: model for model in MODELS for spelling in _spellings(model)}


@lru_cache(maxsize=4096)
def _read(name: str) -> _Card:
    key = _squash(name)
    for cut in range(min(len(key), 24), 1, -1):
        model = _BY_SPELLING.get(key[:cut])
        suffix = _SUFFIX.fullmatch(key, cut) if model else None
        if not model or not suffix:
            continue
        word = suffix[1] or suffix[3] or ""
        form = next((form for sign, form in _FORMS.items() if re.fullmatch(sign, word)), None)
        if form in _PRO_FORMS and not model.name.startswith("RTX PRO"):
            continue
        if model.name == "H100" and suffix[4] == "hbm3":
            form = form or "SXM"
        return _Card(model.name, model, form, int(suffix[2]) if suffix[2] else None)
    return _Card(re.sub("^(rtx|gtx|rx)", "", key))


def _sizes(card: _Card) -> tuple[int, ...]:
    return SIZES_BY_FORM.get((card.key, card.form or ""), card.model.sizes_gb if card.model else ())


def _nominal(card: _Card, reported_gb: float | None) -> int | None:
    sizes = _sizes(card)
    seen_gb = reported_gb if reported_gb and 1 <= reported_gb < 999 else card.size_gb
    if seen_gb is None:
        return sizes[0] if len(sizes) == 1 else None
    # ECC takes up to an eighth, and MiB counted in thousands add a little.
    for known in (sizes, COMMON_SIZES_GB):
        if near := [size for size in known if 0.87 * size <= seen_gb <= 1.05 * size]:
            return min(near, key=lambda size: abs(size - seen_gb))
    return round(seen_gb)


def nominal_vram_gb(advertised: str | None, vram_gb: float | None = None) -> float | None:
    """The nominal memory: 24 for a card that reports 22.5. None where nothing tells."""
    return _nominal(_read(advertised or ""), vram_gb)


@lru_cache(maxsize=16384)
def matches(wanted: str, advertised: str, vram_gb: float | None = None) -> bool:
    """A form factor or a size must match only when `wanted` names it."""
    want, card = _read(wanted), _read(advertised)
    if want.key != card.key or card.model is None:
        return want.key == card.key
    if want.form and want.form != (card.form or card.model.usual_form):
        return False
    return want.size_gb is None or _nominal(want, None) == _nominal(card, vram_gb)


@lru_cache(maxsize=4096)
def canonical(advertised: str, vram_gb: float | None = None) -> str:
    """The name to show and to keep prices under. It matches whatever the advertised card does."""
    card = _read(advertised)
    if card.model is None:
        return " ".join(advertised.replace("_", " ").split())
    size = _nominal(card, vram_gb)
    words = [card.model.name]
    if size is not None and (size,) != _sizes(card):
        words.append(f"{size}GB")
    if card.form and card.form != card.model.usual_form:
        words.append(card.form)
    return " ".join(words)


def model_name(advertised: str) -> str:
    """Equal for all sizes, forms and spellings of one model."""
    return _read(advertised).key


def compute_capability(name: str | None) -> float | None:
    model = _read(name or "").model
    return model.capability if model else None


def cpu_arch(name: str | None) -> str | None:
    """That of the machines in which this card is sold."""
    model = _read(name or "").model
    return model.cpu_arch if model else None


def is_known(name: str) -> bool:
    return _read(name).model is not None


def is_nvidia(name: str) -> bool:
    """Markets seldom name NVIDIA, so a card is taken for theirs unless it says otherwise."""
    return not _OTHER_MAKERS.search(name)


def suggest(name: str, seen: Iterable[str] = ()) -> str | None:
    """The nearest name in the catalogue or among those `seen` on a market."""
    names = {_squash(other): canonical(other) for other in seen}
    names |= {spelling: model.name for spelling, model in _BY_SPELLING.items()}
    close = difflib.get_close_matches(_squash(name[:80]), names, 1, 0.7)
    return names[close[0]] if close else None
