"""What a machine has, and whether that is what was ordered and what the job needs."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from shlex import quote
from typing import Any

from gpusched.placement import gpus, images
from gpusched.placement.offer import Offer
from gpusched.remote.access import Access
from gpusched.remote.environment import load_image
from gpusched.spec import JobSpec
from gpusched.text import one_line, printable

BUSY_UTILIZATION = 20  # percent
BUSY_MEMORY_SHARE = 0.1
BUSY_MEMORY_GB = 1.0  # below this it is the driver or a display
_REPORTED_SHARE = 0.85  # machines report a little less memory and disk than they are sold with
_CONTEXT_GB = 0.1
_FULL_DISK_GB = 0.5
_MOST_GPUS = 64

_FIELDS = "index,name,memory.total,memory.used,utilization.gpu,driver_version"
_CUDA_CHECK = """\
import ctypes
def call(name, *arguments):
    code = getattr(cuda, name)(*arguments)
    if code:
        words = ctypes.c_char_p()
        cuda.cuGetErrorName(code, ctypes.byref(words))
        raise OSError("%s: %s" % (name, words.value.decode() if words.value else code))
try:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, version, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDriverGetVersion", ctypes.byref(version))
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuCtxCreate_v2", ctypes.byref(context), 0, device)
        call("cuCtxDestroy_v2", context)
    print("cuda ok %d %d.%d" % (count.value, version.value // 1000, version.value % 1000 // 10))
except (OSError, AttributeError) as error:
    print("cuda failed %s" % error)
"""


@dataclass(frozen=True)
class MachineReport:
    facts: dict[str, Any]  # fit for JSON
    broken: str | None = None  # bad for anyone
    unfit: str | None = None  # under this job's floors


@dataclass(frozen=True)
class Card:
    index: str
    name: str
    vram_gb: float | None
    used_gb: float | None
    utilization: float | None
    driver: str
    compute_capability: float | None


def survey_script(access: Access, with_gpus: bool) -> str:
    # Files are read with sed, which the sandbox replaces to give its machines their sizes.
    script = """
        cgroup=/sys/fs/cgroup
        echo @disk; df -Pk .
        echo @cpus; getconf _NPROCESSORS_ONLN || nproc
        echo @cpu-quota; sed '' $cgroup/cpu.max $cgroup/cpu/cpu.cfs_quota_us \\
            $cgroup/cpu/cpu.cfs_period_us
        echo @memory; sed -n /MemTotal/p /proc/meminfo
        echo @memory-limit; sed '' $cgroup/memory.max $cgroup/memory/memory.limit_in_bytes
    """
    if not with_gpus:
        return script
    exports = "".join(f"export {quote(f'{name}={value}')}\n" for name, value in access.env.items())
    # Old drivers do not know compute_cap. The cards are read before CUDA makes them look busy.
    return f"""{script}
        {load_image(access)}
        {exports}
        PATH=$PATH:/usr/local/nvidia/bin:/opt/conda/bin
        ask() {{ nvidia-smi --query-gpu="$1" --format=csv,noheader,nounits 2>&1; }}
        cards=$(ask {_FIELDS},compute_cap) || cards=$(ask {_FIELDS}) || echo @smi-failed
        printf '@cards\\n%s\\n@cuda\\n' "$cards"
        if command -v python3 >/dev/null; then
            python3 -c {quote(_CUDA_CHECK)} 2>&1 || echo "status $?"
        else
            echo "no python3"
        fi
    """


def judge(
    output: bytes, spec: JobSpec, offer: Offer, access: Access, with_gpus: bool
) -> MachineReport:
    _, *parts = re.split(r"^@([a-z-]+)\n", printable(output), flags=re.MULTILINE)
    said = dict(zip(parts[::2], parts[1::2], strict=True))
    facts = _system_facts(said)
    faults = list(_disk_faults(facts, spec))
    shortfalls = list(_system_shortfalls(facts, spec, offer))
    if with_gpus:
        cards = _cards(said.get("cards", ""), access)
        facts["gpus"] = [asdict(card) for card in cards]
        if "smi-failed" in said or not cards:
            faults.append(f"nvidia-smi finds no GPU: {one_line(said.get('cards', ''))}")
        else:
            faults += _card_faults(cards, spec, offer)
            faults += _cuda_faults(said.get("cuda", ""), _ordered(spec, offer), facts)
            shortfalls += _card_shortfalls(cards, facts.get("cuda"), spec, offer)
            if offer.pulls_image or access.container:
                shortfalls += _image_shortfalls(cards, facts.get("cuda"), spec)
    return MachineReport(facts, next(iter(faults), None), next(iter(shortfalls), None))


def _number(text: str, unit: float = 1) -> float | None:
    return float(text) / unit if re.fullmatch(r"\s*\d{1,20}(\.\d+)?\s*", text, re.ASCII) else None


def _least(*values: float | None) -> float | None:
    return min((round(value, 2) for value in values if value is not None), default=None)


def _system_facts(said: dict[str, str]) -> dict[str, Any]:
    """A container sees its host's cores and memory, so its cgroup's limits count too."""
    disk = re.search(r"\s(\d+)\s+\d+\s+(\d+)\s+\d+%", said.get("disk", ""))
    share = [_number(word) for word in said.get("cpu-quota", "").split()]
    quota = share[0] / share[1] if len(share) == 2 and share[0] and share[1] else None
    memory = re.search(r"\d+", said.get("memory", ""))
    return {
        "disk_gb": _least(disk and _number(disk[1], 1e9 / 1024)),
        "disk_free_gb": _least(disk and _number(disk[2], 1e9 / 1024)),
        "cpus": _least(_number(said.get("cpus", "")), quota),
        "memory_gb": memory
        and _least(_number(memory[0], 2**20), _number(said.get("memory-limit", ""), 2**30)),
    }


def _disk_faults(facts: dict[str, Any], spec: JobSpec) -> Iterator[str]:
    if (free := facts["disk_free_gb"]) is None:
        yield "df cannot read the disk"
    elif free < min(_FULL_DISK_GB, spec.disk_gb / 2):
        yield f"the disk is full: {free:g} GB free"


def _system_shortfalls(facts: dict[str, Any], spec: JobSpec, offer: Offer) -> Iterator[str]:
    total, free = facts["disk_gb"], facts["disk_free_gb"]
    if None not in (total, free) and (offer.rental or "disk_gb" in spec.model_fields_set):
        # On a disk that was made for this order, the image takes its part.
        made_to_order = _REPORTED_SHARE <= total / max(spec.disk_gb, offer.min_disk_gb) <= 1.15
        if free < spec.disk_gb * (0.1 if made_to_order else _REPORTED_SHARE):
            yield f"{free:g} GB of disk is free, the job needs {spec.disk_gb:g}"
    # A market's figure may be the whole host's, and not the share that it rents out.
    checks_cpus = offer.rental or offer.cpus is None
    checks_memory = offer.rental or offer.memory_gb is None
    if checks_cpus and _under(facts["cpus"], spec.cpus, _REPORTED_SHARE if offer.cpus else 1):
        yield f"{facts['cpus']:g} cores, the job needs {spec.cpus:g}"
    if checks_memory and _under(facts["memory_gb"], spec.memory_gb, _REPORTED_SHARE):
        yield f"{facts['memory_gb']:g} GB of memory, the job needs {spec.memory_gb:g}"


def _under(value: float | None, floor: float | None, share: float = 1) -> bool:
    return value is not None and floor is not None and value < floor * share


def _cards(lines: str, access: Access) -> list[Card]:
    cards = []
    for line in lines.splitlines()[:_MOST_GPUS]:
        cells = [cell.strip()[:80] for cell in line.split(",")]
        if len(cells) in (6, 7) and cells[0].isdigit():
            index, name, total, used, load, driver, capability = [*cells, ""][:7]
            memory = _least(_number(total, 1024)), _least(_number(used, 1024))
            cards.append(Card(index, name, *memory, _number(load), driver, _number(capability)))
    slot = access.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [card for card in cards if card.index in slot or not all(map(str.isdigit, slot))]


def _ordered(spec: JobSpec, offer: Offer) -> int:
    return offer.gpu_count or spec.gpu_count


def _card_faults(cards: list[Card], spec: JobSpec, offer: Offer) -> Iterator[str]:
    if len(cards) < _ordered(spec, offer):
        yield f"{len(cards)} GPUs, where {_ordered(spec, offer)} were ordered"
    ordered_gb = gpus.nominal_vram_gb(offer.gpu, offer.vram_gb)
    for card in cards:
        if offer.gpu and _is_other_model(offer.gpu, card):
            yield f"the GPU is {card.name}, where {offer.gpu} was ordered"
        if _under(card.vram_gb, ordered_gb, _REPORTED_SHARE):
            yield f"the GPU has {card.vram_gb:g} GB, where {ordered_gb:g} were ordered"
    busy = [card for card in cards if _is_busy(card)]
    if busy and offer.rental:  # a pool's slots may share a card on purpose
        used, load = busy[0].used_gb or 0, busy[0].utilization or 0
        yield f"GPU {busy[0].index} is in use by someone else ({used:g} GB, {load:g}% busy)"


def _can_compare(ordered: str, card: Card) -> bool:
    return gpus.is_known(ordered) and gpus.is_known(card.name)


def _is_other_model(ordered: str, card: Card) -> bool:
    """Markets and drivers name forms and sizes differently, so only a different model counts."""
    return _can_compare(ordered, card) and gpus.model_name(ordered) != gpus.model_name(card.name)


def _is_other_form(ordered: str, card: Card) -> bool:
    agree = gpus.matches(ordered, card.name, card.vram_gb) or gpus.matches(card.name, ordered)
    return _can_compare(ordered, card) and not agree


def _is_busy(card: Card) -> bool:
    allowed_gb = max(BUSY_MEMORY_GB, BUSY_MEMORY_SHARE * (card.vram_gb or 0))
    used_gb = card.used_gb or 0
    # A driver that nvidia-smi has just woken can report load, but holds no context.
    working = (card.utilization or 0) >= BUSY_UTILIZATION and used_gb > _CONTEXT_GB
    return working or used_gb > allowed_gb


def _cuda_faults(words: str, ordered: int, facts: dict[str, Any]) -> list[str]:
    if started := re.search(r"^cuda ok (\d{1,4}) (\d{1,3}\.\d{1,3})$", words, re.MULTILINE):
        facts["cuda"] = float(started[2])
        count = int(started[1])
        return [f"CUDA sees {count} GPUs, where {ordered} were ordered"] if count < ordered else []
    # A Python that cannot even run the check is the image's fault, and no evidence on the host.
    if "cuda failed" in words or re.search(r"^status 1[3-9]\d$", words, re.MULTILINE):
        return [f"CUDA does not start: {one_line(words.replace('cuda failed', ''))}"]
    facts["note"] = f"CUDA was not started ({one_line(words)}); judged by nvidia-smi alone"
    return []


def _card_shortfalls(
    cards: list[Card], cuda: float | None, spec: JobSpec, offer: Offer
) -> Iterator[str]:
    floors = spec.placement
    for card in cards:
        wanted = any(gpus.matches(name, card.name, card.vram_gb) for name in spec.gpu)
        if spec.gpu and not wanted and (not offer.gpu or _is_other_form(offer.gpu, card)):
            yield f"the GPU is {card.name}, the job needs {' or '.join(spec.gpu)}"
        nominal_gb = gpus.nominal_vram_gb(card.name, card.vram_gb)
        if _under(nominal_gb, spec.min_vram_gb):
            yield f"the GPU has {nominal_gb:g} GB, the job needs {spec.min_vram_gb:g}"
        if _under(card.compute_capability, floor := floors.min_compute_capability):
            yield f"compute capability {card.compute_capability:g}, the job needs {floor:g}"
    if _under(cuda, floors.min_cuda):
        yield f"CUDA {cuda:g}, the job needs {floors.min_cuda:g}"


def _image_shortfalls(cards: list[Card], cuda: float | None, spec: JobSpec) -> Iterator[str]:
    """The CPU needs no check, since this probe has run in the image."""
    needs = images.implied(spec)
    least, greatest = needs.min_compute_capability, needs.max_compute_capability
    for card in cards:
        capability = card.compute_capability or gpus.compute_capability(card.name)
        if capability and (_under(capability, least) or _under(greatest, capability)):
            yield images.wrong_capability(spec, capability)
    if cuda and _under(cuda, needs.min_cuda):
        yield images.cuda_too_old(spec, cuda)
