"""The sandbox as a whole: its markets, their HTTP server and their machines."""

import importlib
import ipaddress
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from gpusched.errors import InputError
from gpusched.sandbox.http import http_server
from gpusched.sandbox.image import Image
from gpusched.sandbox.machines import Machines
from gpusched.sandbox.market import Market
from gpusched.sandbox.records import Ledger, Rental
from gpusched.sandbox.wire import Wire

MARKETS = ("vast", "clore", "runpod", "shadeform", "gcp", "aws")
TICK_S = 0.05


class Sandbox:
    """Markets on loopback, with no stock until some is added. Use it as a context manager."""

    url: str

    def __init__(
        self,
        folder: Path,
        markets: Iterable[str] = MARKETS,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        reuse_addresses: bool = False,
        image: Image | None = None,
    ) -> None:
        if not _is_loopback(host):
            raise InputError(f"host: the sandbox runs commands, so use 127.0.0.1, not {host!r}")
        self._names = tuple(markets)
        for name in set(self._names) - set(MARKETS):
            raise InputError(f"providers: the sandbox has no {name!r}; use {', '.join(MARKETS)}")
        self._address = (host, port)
        self._machines = Machines(folder.resolve() / "machines", reuse_addresses, image)
        self._wires: dict[str, Wire] = {}
        self._closing = threading.Event()
        self.ledger = Ledger()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            listener = stack.enter_context(self._listen())
            self.url = "http://{}:{}".format(*listener.getsockname())
            stack.enter_context(self._machines)
            for name in self._names:
                wire_class = importlib.import_module(f"gpusched.sandbox.{name}").WIRE
                market = Market(name, wire_class.rules, self.ledger, self._machines)
                self._wires[name] = wire_class(market, self.url)
                market.adapt = self._wires[name].adapt
            server = http_server(listener, list(self._wires.values()))
            for work in (lambda: server.serve_forever(TICK_S), self._keep_time):
                thread = threading.Thread(target=work, name="sandbox", daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        for market in self.markets:
            for fault in market.faults:
                fault.clear()
        self._stack.close()

    @property
    def markets(self) -> list[Market]:
        return [wire.market for wire in self._wires.values()]

    def market(self, name: str = "vast") -> Market:
        return self._wires[name].market

    def env(self, *names: str) -> dict[str, str]:
        """The settings that point gpusched at these markets, or at all that are served."""
        wires = [self._wires[name] for name in names or self._wires]
        return {name: value for wire in wires for name, value in wire.env().items()}

    def home(self, rental: Rental) -> Path:
        """A machine's home folder. It exists from the first command until the rental ends."""
        return self._machines.folder_of(rental) / "home"

    def _listen(self) -> socket.socket:
        try:
            return socket.create_server(self._address, backlog=1024)
        except (OSError, OverflowError) as error:
            raise InputError(f"port: cannot use {self._address[1]} ({error})") from None

    def _keep_time(self) -> None:
        while not self._closing.wait(TICK_S):
            for market in self.markets:
                market.tick()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False
