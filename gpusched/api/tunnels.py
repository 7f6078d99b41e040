"""The WebSockets behind `ssh` and `forward`. docs/api.md describes their messages."""

import asyncio
import fcntl
import os
import signal
import struct
import termios
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from subprocess import PIPE
from typing import Annotated, NamedTuple

from fastapi import Path, Query, WebSocket, WebSocketDisconnect
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from gpusched import protocol, results
from gpusched.api.gate import token_of
from gpusched.api.routing import Acting, Name, Node, new_router
from gpusched.errors import GpuschedError, InputError, ServiceError
from gpusched.runtime import Runtime
from gpusched.services import access, jobs, tokens

router = new_router()

CHECK_EVERY_S = 1
_READ_BYTES = 1 << 16
_POLICY_VIOLATION = 1008
_SIZE = TypeAdapter(protocol.TerminalSize)


@router.get("/jobs/{id}/access")
def check_access(
    runtime: Acting,
    id: Name,
    port: Annotated[int | None, Query(ge=1, le=65535)] = None,
    node: Node = 0,
) -> results.Target:
    """Refuse unless a shell, or a tunnel to the port, can be opened on the job's machine now."""
    if port is None:
        access.shell_relay(runtime, id, (), node, terminal=False)
    else:
        access.port_relay(runtime, id, port)
    return jobs.target(runtime, id)


@router.websocket("/jobs/{id}/shell")
async def shell(link: WebSocket, runtime: Acting, id: Name, node: Node = 0) -> None:
    job_id = (await run_in_threadpool(check_access, runtime, id, None, node))["id"]
    async with _accepted(link):
        asked = protocol.OpenShell.model_validate_json(await link.receive_text())
        relay = await run_in_threadpool(
            access.shell_relay, runtime, job_id, asked.command, node, terminal=bool(asked.terminal)
        )
        await _relay(link, runtime, job_id, relay, asked)


@router.websocket("/jobs/{id}/ports/{port}")
async def tunnel(
    link: WebSocket, runtime: Acting, id: Name, port: Annotated[int, Path(ge=1, le=65535)]
) -> None:
    job_id = (await run_in_threadpool(jobs.target, runtime, id))["id"]
    relay = await run_in_threadpool(access.port_relay, runtime, job_id, port)
    async with _accepted(link):
        await _relay(link, runtime, job_id, relay, protocol.OpenShell())


@asynccontextmanager
async def _accepted(link: WebSocket) -> AsyncIterator[None]:
    await link.accept()
    with suppress(WebSocketDisconnect):
        try:
            yield
        except (ValidationError, KeyError, IndexError):
            await link.close(_POLICY_VIOLATION, "that message is not one of the protocol's")
        except GpuschedError as error:
            await link.close(_POLICY_VIOLATION, str(error).encode()[:120].decode(errors="ignore"))
        else:
            await link.close()


class _Process(NamedTuple):
    process: asyncio.subprocess.Process
    stdin: asyncio.StreamWriter
    outputs: dict[int, asyncio.StreamReader]
    resize: Callable[[tuple[int, int]], None] = lambda _: None


async def _start(relay: access.Relay, asked: protocol.OpenShell, stack: AsyncExitStack) -> _Process:
    environment = dict(os.environ if relay.environment is None else relay.environment)
    if asked.terminal:
        return await _start_on_terminal(relay, environment | {"TERM": asked.terminal}, stack)
    process = await asyncio.create_subprocess_exec(
        *relay.argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment, start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr
    outputs = {protocol.STDOUT: process.stdout, protocol.STDERR: process.stderr}
    return _Process(process, process.stdin, outputs)


async def _start_on_terminal(
    relay: access.Relay, environment: dict[str, str], stack: AsyncExitStack
) -> _Process:
    ours, theirs = os.openpty()
    stack.callback(os.close, ours)
    try:
        # The first terminal that a session's leader opens becomes its own, for Ctrl-C and resizing.
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(theirs), *relay.argv),
            stdin=theirs,
            env=environment,
            start_new_session=True,
        )
    finally:
        os.close(theirs)
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    reading, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(os.dup(ours), "rb", 0)
    )
    writing, flow = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()),
        os.fdopen(os.dup(ours), "wb", 0),
    )
    stack.callback(reading.close), stack.callback(writing.close)

    def resize(size: tuple[int, int]) -> None:
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    writer = asyncio.StreamWriter(writing, flow, None, loop)
    return _Process(process, writer, {protocol.STDOUT: reader}, resize)


async def _relay(
    link: WebSocket, runtime: Runtime, job_id: str, relay: access.Relay, asked: protocol.OpenShell
) -> None:
    """Until the process ends, the client leaves, or the user may no longer be there."""
    async with AsyncExitStack() as stack:
        try:
            started = await _start(relay, asked, stack)
        except OSError as error:
            raise InputError(f"the server cannot run the command: {error.strerror}") from None
        stack.push_async_callback(_stop, started.process)
        started.resize(asked.size)
        work = (
            _pass_input(link, started),
            _pass_output(link, started),
            _keep_checking(runtime, token_of(link), job_id),
        )
        tasks = [asyncio.create_task(each) for each in work]
        for task in tasks:
            stack.callback(task.cancel)
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


async def _stop(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def _pass_input(link: WebSocket, started: _Process) -> None:
    while True:
        message = await link.receive_bytes()
        if message[0] == protocol.RESIZE:
            started.resize(_SIZE.validate_json(message[1:]))
        elif not message[1:]:
            started.stdin.close()
        elif not started.stdin.is_closing():
            with suppress(OSError):  # it has stopped reading, and may have more to say
                started.stdin.write(message[1:])
                await started.stdin.drain()


async def _pass_output(link: WebSocket, started: _Process) -> None:
    async def pass_on(stream: int, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):  # which is how a terminal ends
            while data := await reader.read(_READ_BYTES):
                await link.send_bytes(bytes([stream]) + data)

    await asyncio.gather(*(pass_on(*each) for each in started.outputs.items()))
    code = await started.process.wait()
    await link.send_bytes(bytes([protocol.EXIT]) + b"%d" % (code if code >= 0 else 128 - code))


async def _keep_checking(runtime: Runtime, token: str, job_id: str) -> None:
    def check() -> None:
        jobs.target(runtime.acting_as(tokens.authenticate(runtime, token)), job_id)

    while True:
        await asyncio.sleep(CHECK_EVERY_S)
        with suppress(ServiceError):
            await run_in_threadpool(check)
