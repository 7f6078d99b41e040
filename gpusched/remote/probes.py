"""Measure a machine before a job is trusted to it."""

import hashlib
import os
import socket
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from gpusched.placement.offer import Offer
from gpusched.remote import hardware
from gpusched.remote.channel import CHUNK, Channel
from gpusched.remote.errors import InvalidResponse, ProbeFailed, Unreachable
from gpusched.remote.hardware import MachineReport
from gpusched.remote.host import Host
from gpusched.spec import JobSpec
from gpusched.text import one_line

__all__ = [
    "MachineReport",
    "NetworkReceipt",
    "ProbeFailed",
    "measure_rtt_ms",
    "probe_machine",
    "probe_network",
]

_PINGS = 3
_RTT_TIMEOUT_S = 1.5
_MAX_REPORT = 1 << 16


@dataclass(frozen=True)
class NetworkReceipt:
    """Directions are the machine's, as in an offer: a download goes into it."""

    upload_mbps: float
    download_mbps: float
    bytes: int  # each way
    rtt_ms: float
    sha256: str


@contextmanager
def _probing(host: Host, script: str, timeout_s: float, max_output: int) -> Iterator[Channel]:
    """A machine that never answers is unreachable. One that answers and then lags has failed."""
    deadline = time.monotonic() + timeout_s
    script = f"{host.enter}printf .\n{script}"
    with host.shell.stream(script, timeout_s=timeout_s, max_output=max_output) as channel:
        _expect_dot(channel)
        try:
            yield channel
        except Unreachable:
            if time.monotonic() < deadline:
                raise
            raise ProbeFailed(f"the probe did not finish in {timeout_s:g} s") from None


def _expect_dot(channel: Channel) -> None:
    if channel.read(1) != b".":
        raise ProbeFailed(f"the probe was interrupted: {one_line(channel.finish().stderr)}")


def probe_network(host: Host, megabytes: float, timeout_s: float) -> NetworkReceipt:
    """Send random bytes to the machine, and have them sent back."""
    size = max(1, round(megabytes * 1e6))
    # The file is unlinked at once, so it is gone however the probe ends.
    script = f"""
        exec 3>probe.$$ 4<probe.$$ && rm probe.$$ || exit
        for ping in {" ".join("x" * _PINGS)}; do read -r ping && printf . || exit; done
        head -c {size} >&3 && printf . && read -r ping && cat <&4
    """
    payload = os.urandom(size)
    sent, returned = hashlib.sha256(payload), hashlib.sha256()
    with _probing(host, script, timeout_s, 2 * CHUNK) as channel:

        def answered_in(data: bytes) -> float:
            began = time.perf_counter()
            channel.write(data)
            _expect_dot(channel)
            return time.perf_counter() - began

        rtt_s = min(answered_in(b"\n") for _ in range(_PINGS))
        inward_s = answered_in(payload)
        began, left = time.perf_counter(), size
        channel.write(b"\n")
        while left and (chunk := channel.read(min(left, CHUNK))):
            returned.update(chunk)
            left -= len(chunk)
        outward_s = time.perf_counter() - began
        surplus = channel.finish().stdout
    if surplus or returned.digest() != sent.digest():
        raise ProbeFailed("the probe's bytes came back changed")

    def mbps(seconds: float) -> float:
        # Jitter in the round trip must not make a small probe look endlessly fast.
        return size * 8 / 1e6 / max(seconds - rtt_s, seconds / 10)

    return NetworkReceipt(mbps(outward_s), mbps(inward_s), size, rtt_s * 1e3, sent.hexdigest())


def probe_machine(host: Host, spec: JobSpec, offer: Offer, timeout_s: float) -> MachineReport:
    """Whether the machine is what was ordered, works, and meets the job's floors."""
    if host.access.scheduled:
        return MachineReport({"note": "not probed: the scheduler picks the node"})
    with_gpus = spec.placement.probe_gpu and spec.gpu_count > 0
    script = hardware.survey_script(host.access, with_gpus)
    try:
        with _probing(host, script, timeout_s, _MAX_REPORT) as channel:
            output = channel.finish().stdout
    except (ProbeFailed, InvalidResponse) as error:
        return MachineReport({}, broken=str(error))
    return hardware.judge(output, spec, offer, host.access, with_gpus)


def measure_rtt_ms(addresses: Iterable[str]) -> dict[str, float]:
    """The best of a few TCP handshakes with each "host:port". Silent ones are left out."""
    unique = list(dict.fromkeys(addresses))
    with ThreadPoolExecutor(max_workers=48) as threads:
        measured = zip(unique, threads.map(_handshake_ms, unique), strict=True)
        return {address: ms for address, ms in measured if ms is not None}


def _handshake_ms(address: str) -> float | None:
    name, _, port = address.rpartition(":")
    times = []
    try:
        found = socket.getaddrinfo(name.strip("[]"), int(port), type=socket.SOCK_STREAM)
        family, kind, _, _, peer = found[0]
        for _ in range(_PINGS):
            with socket.socket(family, kind) as link:
                link.settimeout(_RTT_TIMEOUT_S)
                began = time.perf_counter()
                link.connect(peer)
                times.append((time.perf_counter() - began) * 1e3)
    except (OSError, ValueError, OverflowError):
        pass
    return min(times, default=None)
