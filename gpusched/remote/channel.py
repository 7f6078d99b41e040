"""The input and output of a running script, with limits on time and on buffered output."""

import fcntl
import math
import os
import select
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from gpusched.artifacts.progress import Tracker
from gpusched.remote.errors import Aborted, DiskFull, InvalidResponse, RemoteError, Unreachable
from gpusched.remote.transports.base import Transport
from gpusched.text import one_line, printable

CHUNK = 1 << 20
STALL_S = 120.0
SLOWEST_BYTES_PER_S = 4096
_STDERR_KEPT = 16 << 10
_NOISE_LIMIT = 16 << 20  # of login banner and standard error together
_ABORT_POLL_S = 0.1
_SMALL_PIECE = 4096


@dataclass
class Traffic:
    """Bytes sent to and received from a machine, whether or not the call then succeeded."""

    sent: int = 0
    received: int = 0
    tracker: Tracker = field(default_factory=Tracker, compare=False)  # of the current transfer


@dataclass(frozen=True)
class Result:
    code: int
    stdout: bytes
    stderr: str

    def checked(self, doing: str) -> bytes:
        """Return standard output, or raise RemoteError if the script failed."""
        if self.code == 0:
            return self.stdout
        if any(words in self.stderr.lower() for words in ("no space left", "quota exceeded")):
            raise DiskFull(f"disk full while {doing}")
        raise RemoteError(f"{doing} failed ({self.code}): {one_line(self.stderr)}")


class Channel:
    """With `timeout_s` the whole call is limited. Without it, a call fails if it stalls or crawls.

    `start_marker` is the script's first output. Anything before it is a login banner, and dropped.
    """

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        *,
        transport: Transport,
        start_marker: bytes | None,
        timeout_s: float | None,
        max_output: int,
        abort: threading.Event | None,
        traffic: Traffic,
    ) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._in, self._out, self._err = process.stdin, process.stdout, process.stderr
        self._transport = transport
        self._start_marker = start_marker
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._stall_budget_s = STALL_S
        self._max_output = max_output
        self._abort = abort
        self._traffic = traffic
        self._output: deque[memoryview] = deque()
        self._held = 0
        self._errors = self._banner = b""
        self._noise = 0
        for pipe in (self._in, self._out, self._err):
            os.set_blocking(pipe.fileno(), False)
        self._wide = False
        if timeout_s is None and hasattr(fcntl, "F_SETPIPE_SZ"):
            with suppress(OSError):  # a larger pipe buffer is only an optimisation
                fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, CHUNK)
                fcntl.fcntl(self._out, fcntl.F_SETPIPE_SZ, CHUNK)
                self._wide = True

    def write(self, data: bytes) -> int:
        """If the script has stopped reading, `data` is dropped and `finish` tells why."""
        view = memoryview(data)
        self._feed(lambda pipe, at: os.write(pipe, view[at : at + CHUNK]), len(data))
        return len(data)

    @property
    def takes_files(self) -> bool:
        """Whether `write_file` works. It needs Linux, as do larger pipe buffers."""
        return self._wide

    def write_file(self, file: IO[bytes], size: int) -> None:
        """As `write`, without copying the bytes through this process."""
        self._feed(lambda pipe, at: os.sendfile(pipe, file.fileno(), at, size - at), size)

    def _feed(self, send: Callable[[int, int], int], size: int) -> None:
        done = 0
        while done < size and not self._in.closed:
            if not self._pump(writing=True):
                continue
            try:
                sent = send(self._in.fileno(), done)
            except BlockingIOError:
                continue
            except BrokenPipeError:
                self._in.close()
                return
            if not sent:
                raise OSError("the object is shorter than recorded")
            done += sent
            self._traffic.sent += sent
            self._traffic.tracker.add(sent)
            self._progress(sent)
            if done < size:
                self._let_pipe_fill()

    @property
    def listening(self) -> bool:
        return not self._in.closed

    def close_input(self) -> None:
        self._in.close()

    def read(self, size: int) -> bytes:
        """Up to `size` bytes; none at the end."""
        if size >= CHUNK and not self._output:
            self._let_pipe_fill()
        while not self._output and not self._out.closed:
            self._pump()
        if not self._output:
            return b""
        data = self._output.popleft()
        if len(data) > size:
            self._output.appendleft(data[size:])
            data = data[:size]
        self._held -= len(data)
        whole = data.obj
        return whole if isinstance(whole, bytes) and len(whole) == len(data) else bytes(data)

    def finish(self) -> Result:
        """Wait for the script's end. The result holds the output that was not read."""
        self._in.close()
        while not self._out.closed:
            self._pump()
        # A shared connection may keep standard error open, so its end is not waited for.
        pause_s = 0.0005
        while (code := self._process.poll()) is None:
            self._pump(longest_s=pause_s)
            pause_s = min(2 * pause_s, _ABORT_POLL_S)
        if not self._err.closed:
            self._receive(self._err)
        output, stderr = b"".join(self._output), printable(self._errors)
        started = self._start_marker is None
        if self._transport.is_broken(code, stderr, started=started):
            detail = one_line(stderr) or ("" if started else one_line(self._banner))
            raise Unreachable(f"{self._transport.name} failed: {detail or 'the connection closed'}")
        return Result(code, output, stderr)

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for pipe in (self._in, self._out, self._err):
            pipe.close()

    def _pump(self, *, writing: bool = False, longest_s: float = _ABORT_POLL_S) -> bool:
        """Wait briefly, buffer any output, and return whether input can be written."""
        if self._abort is not None and self._abort.is_set():
            raise Aborted("the step was aborted")
        began = time.monotonic()
        left_s = self._stall_budget_s if self._deadline is None else self._deadline - began
        if left_s <= 0:
            what = "the transfer stalled" if self._deadline is None else "no answer in time"
            raise Unreachable(f"{what} {one_line(self._errors)}".strip())
        sources = {pipe.fileno(): pipe for pipe in (self._out, self._err) if not pipe.closed}
        poller = select.poll()
        for descriptor in sources:
            poller.register(descriptor, select.POLLIN)
        if writing:
            poller.register(self._in, select.POLLOUT)
        ready = [
            descriptor for descriptor, _ in poller.poll(math.ceil(min(left_s, longest_s) * 1e3))
        ]
        self._stall_budget_s -= time.monotonic() - began
        for descriptor in sources.keys() & ready:
            self._receive(sources[descriptor])
        return writing and self._in.fileno() in ready

    def _receive(self, pipe: IO[bytes]) -> None:
        try:
            data = os.read(pipe.fileno(), CHUNK if self._deadline is None else 1 << 16)
        except BlockingIOError:
            return
        self._traffic.received += len(data)
        if not data:
            pipe.close()
        elif pipe is self._err:
            self._noise += len(data)
            self._errors = (self._errors + data)[-_STDERR_KEPT:]
        else:
            self._progress(len(data))
            if self._start_marker:
                data = self._after_start_marker(self._start_marker, data)
            self._held += len(data)
            if self._output and len(self._output[-1]) < _SMALL_PIECE:
                data = bytes(self._output.pop()) + data  # or tiny reads would each keep an object
            if data:
                self._output.append(memoryview(data))
        if self._held > self._max_output or self._noise > _NOISE_LIMIT:
            raise InvalidResponse("the machine sent more output than this step allows")

    def _after_start_marker(self, start_marker: bytes, data: bytes) -> bytes:
        banner, found, rest = (self._banner + data).partition(start_marker)
        self._noise += len(data) - len(rest)
        self._banner = banner[-_STDERR_KEPT:]
        if found:
            self._start_marker = None
        return rest

    def _let_pipe_fill(self) -> None:
        """Pause briefly. Waking for every small packet would take CPU time from the transport."""
        if self._wide:
            time.sleep(0.001)

    def _progress(self, count: int) -> None:
        self._stall_budget_s = min(STALL_S, self._stall_budget_s + count / SLOWEST_BYTES_PER_S)
