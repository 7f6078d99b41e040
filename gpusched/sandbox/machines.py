"""The sandbox's machines: folders behind an SSH server, each with its own port and host key."""

import asyncio
import contextlib
import resource
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

import asyncssh

from gpusched.sandbox.container import Container
from gpusched.sandbox.image import Image
from gpusched.sandbox.records import Rental
from gpusched.sandbox.sessions import Channel, Link, run_session
from gpusched.sandbox.shared import Shared

# With more machines than this, `onstart` waits for the first login, to spare the computer.
EAGER_MACHINES = 200
OPEN_FILES = 16384  # a running machine holds one socket


class _Machine:
    def __init__(self, container: Container, listener: socket.socket) -> None:
        self.rental = rental = container.rental
        self.container = container
        self.listener = listener
        self.up = False
        self.host_key: asyncssh.SSHKey | None = None
        self.connections: set[asyncssh.SSHServerConnection] = set()
        self._links = (Link(rental, inbound=True), Link(rental, inbound=False))

    @property
    def answers(self) -> bool:
        return self.up and self.rental.reachable and self.rental.sshd

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.abort()

    async def serve(self, client: socket.socket) -> None:
        self.host_key = self.host_key or asyncssh.generate_private_key("ssh-ed25519")
        with contextlib.suppress(OSError, asyncssh.Error):
            await asyncssh.run_server(
                client,
                config=None,
                server_factory=lambda: _Login(self),
                server_host_keys=[self.host_key],
                process_factory=self._run,
                encoding=None,
                line_editor=False,
                gss_host=None,
                agent_forwarding=False,
                # The cheapest choices: both ends share this computer's cores.
                kex_algs=["curve25519-sha256"],
                encryption_algs=["aes128-gcm@openssh.com"],
                compression_algs=["none"],
            )

    async def _run(self, channel: Channel) -> None:
        if self.answers:
            await run_session(channel, self.container, *self._links)
        else:
            self.hang_up()


class _Login(asyncssh.SSHServer):
    def __init__(self, machine: _Machine) -> None:
        self._machine = machine

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._machine.connections.add(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._machine.connections.discard(self._connection)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        """A machine's loopback is this computer's."""
        return dest_host in ("localhost", "127.0.0.1")

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        rental = self._machine.rental
        offered = key.export_public_key().decode().split()[:2]
        return username == rental.user and any(k.split()[:2] == offered for k in rental.ssh_keys)


class Machines:
    """Runs an event loop in a thread. Other threads call in, and wait for the effect."""

    def __init__(self, folder: Path, reuse_addresses: bool, image: Image | None = None) -> None:
        self._folder = folder
        self.shared = Shared(folder / f"shared-{secrets.token_hex(4)}", image or Image())
        self._reuse_addresses = reuse_addresses
        self._machines: dict[Rental, _Machine] = {}
        self._spare_listeners: list[socket.socket] = []
        self._handshakes: set[asyncio.Task[None]] = set()
        self._lock = threading.RLock()
        self._closed = False

    def __enter__(self) -> Self:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < OPEN_FILES:
            with contextlib.suppress(ValueError, OSError):
                wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        self._unanswered = socket.socket()
        self._unanswered.bind(("127.0.0.1", 0))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ssh", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._destroy(list(self._machines.values()))
            self._machines.clear()
            self.shared.delete()
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for listener in [*self._spare_listeners, self._unanswered]:
            listener.close()

    @property
    def dead_port(self) -> int:
        """A port of ours on which nothing answers."""
        return int(self._unanswered.getsockname()[1])

    def folder_of(self, rental: Rental) -> Path:
        return self._folder / f"{rental.market}-{rental.number}"

    def reserve(self, rental: Rental) -> None:
        """Give a machine its address before it boots."""
        with self._lock:
            self._install(rental)

    def start(self, rental: Rental) -> None:
        with self._lock:
            if self._closed:
                return
            machine = self._machines.get(rental) or self._install(rental)
            if rental.onstart and len(self._machines) <= EAGER_MACHINES:
                machine.container.activate()
            machine.up = True

    def halt(self, rental: Rental) -> None:
        with self._lock:
            if machine := self._machines.get(rental):
                self._halt([machine])

    def destroy(self, rental: Rental) -> None:
        with self._lock:
            if machine := self._machines.pop(rental, None):
                self._destroy([machine])

    def hang_up(self, rental: Rental) -> None:
        with self._lock:
            if machine := self._machines.get(rental):
                self._in_loop(_Machine.hang_up, [machine])

    def change_host_key(self, rental: Rental) -> None:
        if machine := self._machines.get(rental):
            machine.host_key = None
            self.hang_up(rental)

    def _halt(self, machines: list[_Machine]) -> None:
        for machine in machines:
            machine.up = False
        self._in_loop(_Machine.hang_up, machines)
        Container.kill([machine.container for machine in machines])

    def _destroy(self, machines: list[_Machine]) -> None:
        self._halt(machines)
        self._in_loop(lambda machine: self._loop.remove_reader(machine.listener), machines)
        for machine in machines:
            machine.container.delete()
            if self._reuse_addresses:
                self._spare_listeners.append(machine.listener)
            else:
                machine.listener.close()

    def _install(self, rental: Rental) -> _Machine:
        spare = self._spare_listeners
        listener = spare.pop() if spare else socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        rental.ssh_port = listener.getsockname()[1]
        container = Container(rental, self.folder_of(rental), self.shared)
        machine = self._machines[rental] = _Machine(container, listener)
        self._loop.call_soon_threadsafe(self._loop.add_reader, listener, self._accept, machine)
        return machine

    def _accept(self, machine: _Machine) -> None:
        try:
            client, _ = machine.listener.accept()
        except OSError:
            return
        if not machine.answers:
            client.close()
            return
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = self._loop.create_task(machine.serve(client))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    def _in_loop(self, action: Callable[[_Machine], object], machines: list[_Machine]) -> None:
        async def act() -> None:
            for machine in machines:
                action(machine)

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    async def _wind_down(self) -> None:
        """Let sessions reap their killed processes."""
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            _, stuck = await asyncio.wait(tasks, timeout=2)
            for task in stuck:
                task.cancel()
            await asyncio.gather(*stuck, return_exceptions=True)
        await self._loop.shutdown_default_executor()
