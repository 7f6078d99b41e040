"""One SSH command or shell: a real process, with its traffic counted and throttled."""

import asyncio
import contextlib
import os
import signal
import termios
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable

import asyncssh

from gpusched.sandbox.container import Container
from gpusched.sandbox.records import Rental

Channel = asyncssh.SSHServerProcess[bytes]
Read = Callable[[int], Awaitable[bytes]]
Writer = asyncio.StreamWriter | asyncssh.SSHWriter[bytes]
CHUNK = 1 << 20
SLOW_CHUNK = 1 << 15
HUNG_UP = (OSError, asyncssh.Error)


class Link:
    """One direction of a machine's network, shared by all its sessions."""

    def __init__(self, rental: Rental, inbound: bool) -> None:
        self._rental = rental
        self._inbound = inbound
        self._free_at = 0.0

    async def carry(self, read: Read) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        while data := await read(SLOW_CHUNK if self._rental.host.real_mbps else CHUNK):
            if mbps := self._rental.host.real_mbps:
                self._free_at = max(self._free_at, loop.time()) + len(data) * 8 / (mbps * 1e6)
                await asyncio.sleep(self._free_at - loop.time())
            if self._inbound:
                self._rental.bytes_in += len(data)
            else:
                self._rental.bytes_out += len(data)
            yield data

    async def copy(self, read: Read, writer: Writer) -> None:
        async for data in self.carry(read):
            writer.write(data)
            await writer.drain()


async def run_session(channel: Channel, container: Container, inward: Link, outward: Link) -> None:
    """The process starts before anything is awaited, so that a halt cannot miss it."""
    container.activate()
    run = _run_on_terminal if channel.term_type else _run_on_pipes
    code = await run(channel, container, inward, outward)
    with contextlib.suppress(*HUNG_UP):
        if code < 0:
            channel.exit_with_signal(signal.Signals(-code).name.removeprefix("SIG"))
        else:
            channel.exit(code)


async def _run_on_pipes(channel: Channel, container: Container, inward: Link, outward: Link) -> int:
    process = await asyncio.create_subprocess_exec(
        *("/bin/sh", "-c", channel.command or "exec sh"),
        cwd=container.home,
        env=container.env(),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
        limit=CHUNK,
    )
    assert process.stdin and process.stdout and process.stderr

    async def feed(stdin: asyncio.StreamWriter) -> None:
        with contextlib.closing(stdin), contextlib.suppress(*HUNG_UP):
            await inward.copy(channel.stdin.read, stdin)

    async def relay(descriptor: int, source: asyncio.StreamReader, writer: Writer) -> None:
        try:
            await outward.copy(source.read, writer)
        except HUNG_UP:
            _close_pipe(process, descriptor)  # as under sshd, the next write meets SIGPIPE

    feeding = asyncio.create_task(feed(process.stdin))
    try:
        await asyncio.gather(
            relay(1, process.stdout, channel.stdout), relay(2, process.stderr, channel.stderr)
        )
        return await process.wait()
    finally:
        feeding.cancel()


def _close_pipe(process: Process, descriptor: int) -> None:
    # asyncio has no public way to close the reading end of a child's pipe.
    process._transport.get_pipe_transport(descriptor).close()  # type: ignore[attr-defined]


async def _run_on_terminal(
    channel: Channel, container: Container, inward: Link, outward: Link
) -> int:
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (channel.term_size[1], channel.term_size[0]))
    # Opening the terminal by name makes it the session's own, which Ctrl-C needs.
    script = 'exec /bin/sh -c "$2" <>"$1" >&0 2>&0'
    process = await asyncio.create_subprocess_exec(
        *("/bin/sh", "-c", script, "sh", os.ttyname(slave), channel.command or "exec sh -i"),
        cwd=container.home,
        env=container.env() | {"TERM": channel.term_type or ""},
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
    )
    os.close(slave)
    screen = asyncio.StreamReader()
    terminal, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(screen), os.fdopen(master, "rb", buffering=0)
    )

    async def feed() -> None:
        with contextlib.closing(terminal), contextlib.suppress(*HUNG_UP):
            while True:
                try:
                    async for data in inward.carry(channel.stdin.read):
                        if not terminal.is_closing():
                            os.write(master, data)
                    return await channel.wait_closed()
                except asyncssh.TerminalSizeChanged as size:
                    termios.tcsetwinsize(master, (size.height, size.width))

    feeding = asyncio.create_task(feed())
    try:
        with contextlib.suppress(*HUNG_UP):  # reading a terminal that nobody holds gives EIO
            await outward.copy(screen.read, channel.stdout)
        return await process.wait()
    finally:
        feeding.cancel()
