"""`ssh` and `forward` through a server, which keeps the machines' keys to itself."""

import atexit
import json
import os
import shutil
import signal
import socket
import socketserver
import ssl
import sys
import tempfile
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from gpusched import protocol
from gpusched.client.connection import Connection, cause_of, path
from gpusched.client.login import Login
from gpusched.errors import GpuschedError, InputError, ServiceError
from gpusched.supervisor import module_command
from gpusched.text import as_text, plain

_READ_BYTES = 1 << 16


def argv(login: Login, *arguments: str) -> list[str]:
    """The token is not on that command line, but in a private file while this process lives."""
    folder = tempfile.mkdtemp(prefix="gpusched-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    login.save(file := Path(folder, "login"))
    return module_command(__name__, str(file), *arguments)


def _open(connection: Connection, route: str) -> ClientConnection:
    url, context = connection.login.url, None
    if url.startswith("https:"):
        trusted = connection.trusted_certificates
        where = {"capath" if os.path.isdir(trusted) else "cafile": trusted}
        context = ssl.create_default_context(**where)  # type: ignore[arg-type]
    try:
        return connect(
            "ws" + url.removeprefix("http") + protocol.PREFIX + route,
            additional_headers=connection.headers,
            ssl=context,
            proxy=True if context else None,
            compression=None,
        )
    except InvalidStatus as refusal:
        reply = refusal.response
        raise connection.error_of(reply.status_code, reply.headers, bytes(reply.body)) from None
    except (OSError, WebSocketException) as error:
        raise ServiceError(f"the server {url} does not answer: {cause_of(error)}") from None


def _ended(closed: ConnectionClosed) -> ServiceError:
    return ServiceError(
        (closed.rcvd and closed.rcvd.reason) or "the connection to the server broke"
    )


def _pass_input(link: ClientConnection, read: Callable[[], bytes]) -> None:
    """In the background. An empty piece tells the other side that no more will come."""

    def run() -> None:
        with suppress(OSError, ConnectionClosed):
            for data in iter(read, b""):
                link.send(bytes([protocol.STDIN]) + data)
        with suppress(ConnectionClosed):
            link.send(bytes([protocol.STDIN]))

    threading.Thread(target=run, daemon=True).start()


def _pass_output(link: ClientConnection, write: Callable[[int, bytes], object]) -> int:
    """Returns the exit code."""
    try:
        while (message := link.recv(decode=False))[0] != protocol.EXIT:
            write(message[0], message[1:])
    except ConnectionClosed as closed:
        raise _ended(closed) from None
    return int(message[1:])


def _size() -> tuple[int, int]:
    columns, lines = shutil.get_terminal_size()
    return lines, columns


@contextmanager
def _raw_terminal(link: ClientConnection) -> Iterator[None]:
    def resize() -> None:
        with suppress(ConnectionClosed):
            link.send(bytes([protocol.RESIZE]) + json.dumps(_size()).encode())

    usual = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize).start())
    tty.setraw(0, termios.TCSADRAIN)  # keeps what was typed ahead
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, usual)


def _write_out(stream: int, data: bytes) -> None:
    file = sys.stdout if stream == protocol.STDOUT else sys.stderr
    file.buffer.write(data)
    file.flush()


def shell(connection: Connection, job_id: str, command: Sequence[str], node: int) -> int:
    """Returns the command's exit code."""
    wants_terminal = not command and os.isatty(0)
    terminal = os.environ.get("TERM") or "xterm" if wants_terminal else None
    with _open(connection, f"{path('jobs', job_id, 'shell')}?node={node}") as link:
        link.send(json.dumps({"command": command, "terminal": terminal, "size": _size()}))
        with _raw_terminal(link) if terminal else nullcontext():
            _pass_input(link, lambda: os.read(0, _READ_BYTES))
            return _pass_output(link, _write_out)


def forward(
    connection: Connection, job_id: str, port: int, local_port: int, on_ready: Callable[[], None]
) -> None:
    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            try:
                with _open(connection, path("jobs", job_id, "ports", str(port))) as link:
                    _pass_input(link, lambda: self.request.recv(_READ_BYTES))
                    _pass_output(link, self.write)
            except GpuschedError as error:
                print(f"gpusched: {plain(str(error))}", file=sys.stderr)
            except OSError:
                pass  # the program on this side has hung up
            with suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)  # ends the thread that reads it

        def write(self, stream: int, data: bytes) -> None:
            if stream == protocol.STDOUT:
                self.request.sendall(data)
            else:
                _write_out(stream, data)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    try:
        server = Server(("127.0.0.1", local_port), Handler)
    except OSError as error:
        raise InputError(f"port {local_port}: {error.strerror}; choose a --local-port") from None
    with server:
        on_ready()
        server.serve_forever()


def _main(login_file: str, what: str, job_id: str, *rest: str) -> int:
    if (login := Login.load(Path(login_file))) is None:
        raise InputError("the program that made this command has ended; use `gpusched ssh`")
    if what == "ssh":
        return shell(Connection(login), job_id, list(map(as_text, rest[1:])), int(rest[0]))
    forward(Connection(login), job_id, int(rest[0]), int(rest[1]), lambda: None)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main(*sys.argv[1:]))
    except GpuschedError as problem:
        sys.exit(f"gpusched: {plain(str(problem))}")
