"""What NVIDIA's driver says of this machine's GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

from gpusched.providers.base import ProviderError

# An idle GPU, even one that drives a desktop, has less of its memory in use than this.
_IDLE_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    vram_gb: float | None


@contextmanager
def _handles() -> Iterator[dict[str, Any]]:
    """By index. A GPU that has failed, or that we may not use, does not hide the others."""
    try:
        pynvml.nvmlInit()
        try:
            handles = {}
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):
                    handles[str(index)] = pynvml.nvmlDeviceGetHandleByIndex(index)
            yield handles
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise ProviderError(f"cannot ask the NVIDIA driver: {error}") from error


def _memory(handle: Any) -> Any:
    with suppress(pynvml.NVMLError_NotSupported):  # a GPU that shares the system's memory
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    return None


@cache  # waking the driver can take a second
def gpus() -> tuple[Gpu, ...]:
    with _handles() as handles:
        return tuple(
            Gpu(
                index,
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetName(handle),
                round(memory.total / 2**30) if (memory := _memory(handle)) else None,
            )
            for index, handle in handles.items()
        )


def users() -> dict[str, list[int | None]]:
    """The ids of the computing processes by GPU index. None is one that a container hides."""
    found: dict[str, list[int | None]] = {}
    with _handles() as handles:
        for index, handle in handles.items():
            found[index] = []
            with suppress(pynvml.NVMLError_NotSupported):
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                found[index] += [process.pid for process in processes]
            memory = _memory(handle)
            if not found[index] and memory and memory.used > _IDLE_MEMORY_FRACTION * memory.total:
                found[index].append(None)
    return found
