"""The GPUs of the worker's own machine."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from gpusched.placement.offer import Offer
from gpusched.providers import activation
from gpusched.providers.base import (
    CreateResult,
    Machine,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    Purchase,
    ScanResult,
)
from gpusched.providers.local import AUTO, PLUGIN, nvml
from gpusched.providers.pool_base import ENDED, PoolProvider, end_order
from gpusched.providers.slots import host_offers, slot_environment
from gpusched.remote.access import Access
from gpusched.spec.pools import slot_devices

NAME = PLUGIN.name
VISIBLE = "CUDA_VISIBLE_DEVICES"
LINGER_S = 10  # the driver lists a process for a moment after its death


def slot_offers(host: str, slots: Sequence[str]) -> list[Offer]:
    return [replace(offer, worker_host=host) for offer in host_offers(NAME, host, slots)]


def busy_gpus(root: Path | None = None) -> set[str]:
    """The indexes of the GPUs on which anything computes, other than jobs run under `root`."""
    return {
        index
        for index, pids in nvml.users().items()
        if not all(root and _is_ours(pid, index, root) for pid in pids)
    }


def _visible(gpus: Sequence[nvml.Gpu]) -> list[nvml.Gpu]:
    """As CUDA reads the variable: indexes or UUID prefixes, up to the first that names no GPU."""
    if VISIBLE not in os.environ:
        return list(gpus)
    visible: list[nvml.Gpu] = []
    for word in map(str.strip, os.environ[VISIBLE].split(",")):
        is_uuid = word.startswith("GPU-")
        named = [
            gpu for gpu in gpus if word == gpu.index or (is_uuid and gpu.uuid.startswith(word))
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _is_ours(pid: int | None, index: str, root: Path) -> bool:
    try:
        if pid and (process := psutil.Process(pid)).cmdline():
            return Path(process.environ().get("GPUSCHED_ORDER_DIR", "")).parent == root
    except psutil.AccessDenied:
        return False
    except psutil.NoSuchProcess:
        pass
    # It is dying, or we are in a container and the id is the host's: go by our own use of the GPU.
    marks = _marks(root, index)
    with suppress(FileNotFoundError):
        return bool(os.listdir(marks)) or time.time() - marks.stat().st_mtime < LINGER_S
    return False


def _marks(root: Path, device: str) -> Path:
    """Holds a file for each live order on the device, so it last changed when one came or left."""
    return root / ".devices" / device


class Local(PoolProvider):
    name = NAME
    capabilities = PLUGIN.capabilities

    def __init__(self, host: str, slots: Sequence[str], root: Path) -> None:
        self._host = host
        self._root = root.resolve()
        self._given = None if list(slots) == [AUTO] else slot_offers(host, slots)

    def offers(self, queries: Sequence[OfferQuery]) -> ScanResult:
        if self._given is None:
            return self._detect()
        gpus: Sequence[nvml.Gpu] = ()
        if any(offer.gpu_count for offer in self._given):
            with suppress(ProviderError):
                gpus = nvml.gpus()
        return ScanResult([_described(offer, gpus) for offer in self._given])

    def _detect(self) -> ScanResult:
        try:
            every, busy = nvml.gpus(), busy_gpus(self._root)
        except ProviderError as error:
            return ScanResult([], [f"no GPUs detected: {error}"])
        gpus = _visible(every)
        if every and not gpus:
            return ScanResult([], [f"{VISIBLE}={os.environ[VISIBLE]!r} names none of the GPUs"])
        offers = slot_offers(self._host, [gpu.index for gpu in gpus if gpu.index not in busy])
        return ScanResult(
            [_described(replace(o, details={**o.details, AUTO: "yes"}), gpus) for o in offers],
            [_in_use(gpu.index) for gpu in gpus if gpu.index in busy],
        )

    def quote(self, offer: Offer) -> Offer:
        if AUTO in offer.details and (index := offer.details["slot"]) in busy_gpus(self._root):
            raise OfferUnavailable(_in_use(index))
        return offer

    def create(self, purchase: Purchase) -> CreateResult:
        label, slot = purchase.label, self.quote(purchase.offer).details["slot"]
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if lines := activation.activation(purchase.spec):
                (self._root / label).mkdir(mode=0o700, exist_ok=True)
                (self._root / label / activation.FILE).write_bytes(os.fsencode(lines))
            for device in slot_devices(slot):
                _marks(self._root, device).mkdir(parents=True, exist_ok=True)
                (_marks(self._root, device) / label).touch()
        except OSError as error:
            raise OfferUnavailable(f"cannot write in {self._root}: {error.strerror}") from error
        machine = self._machine(label, slot)
        return CreateResult(machine.id, machine)

    def machine(self, machine_id: str) -> Machine | None:
        label, _, slot = machine_id.partition(":")
        return None if (self._root / label / ENDED).exists() else self._machine(label, slot)

    def _machine(self, label: str, slot: str) -> Machine:
        root = str(self._root)
        activates = (self._root / label / activation.FILE).exists()
        access = Access(
            ssh=None,
            root=root,
            prelude=activation.prelude(root, label) if activates else "",
            env=slot_environment(slot),
        )
        return Machine(id=f"{label}:{slot}", state="running", label=label, access=access)

    def terminate(self, machine_id: str) -> bool:
        label, _, slot = machine_id.partition(":")
        end_order(Access(ssh=None, root=str(self._root)), label, clean=True)
        for device in slot_devices(slot):
            with suppress(OSError):
                (_marks(self._root, device) / label).unlink()
        return True


def _in_use(index: str) -> str:
    return f"GPU {index} is in use by another program"


def _described(offer: Offer, gpus: Sequence[nvml.Gpu]) -> Offer:
    devices = set(slot_devices(offer.details["slot"]))
    found = [gpu for gpu in gpus if devices & {gpu.index, gpu.uuid}]
    if not found or len(found) < len(devices):
        return offer
    least = min(found, key=lambda gpu: gpu.vram_gb or 0)
    alike = all(gpu.name == least.name for gpu in found)
    return replace(offer, gpu=least.name if alike else None, vram_gb=least.vram_gb)
