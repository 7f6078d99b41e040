"""How a market's wire format plugs in.

A module of this package, named after its market, sets `WIRE` to a subclass of `Wire`. Its handlers
translate between HTTP and `Market`; the server does keys, rate limits, faults and the ledger.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from flask import request
from flask.typing import ResponseReturnValue

from gpusched.sandbox.market import Market
from gpusched.sandbox.records import Account, Host, Rental, Rules

Reply = ResponseReturnValue  # Flask writes a Decimal as a string: use float() for a JSON number


@dataclass(frozen=True)
class Caller:
    account: Account  # the market's first one, on a public route called without a key
    rental: Rental | None  # set when the key is that rental's own
    body: Any  # the request's JSON, or None


@dataclass(frozen=True)
class Route:
    """`handler(caller, **path_arguments)` runs under the market's lock, in a Flask request.

    A KeyError, TypeError, ValueError or ArithmeticError in it becomes `Wire.bad_request`.
    """

    method: str
    path: str  # a Flask rule, from the root: all markets share one address
    operation: str  # for faults and the ledger: search, create, list, get, delete, bid, ...
    handler: Callable[..., Reply]
    gaps: Mapping[str, float] = field(default_factory=dict)  # bucket to real seconds between calls
    public: bool = False  # needs no key
    rental_key: bool = False  # also takes a rental's own key; the handler checks whose it is


class Wire(ABC):
    rules: ClassVar[Rules]

    def __init__(self, market: Market, url: str) -> None:
        self.market = market
        self.url = url

    @abstractmethod
    def routes(self) -> list[Route]: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Reply:
        """The market's usual error reply. The server asks for 400, 401, 429 and 500."""

    def key(self) -> str:
        """The key that the current request carries."""
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        return key if scheme == "Bearer" else ""

    def body(self) -> Any:
        """The current request's parameters."""
        return request.get_json(force=True, silent=True)

    def resolve(self, route: Route, body: Any) -> Route:
        """The route that serves the current request, for an API whose calls share one path."""
        return route

    def bad_request(self, error: Exception) -> Reply:
        return self.error(400, f"invalid request: {error!r}")

    def adapt(self, host: Host) -> None:  # noqa: B027
        """Turn a new host, described in common terms ("RTX 4090"), into one this market sells."""

    def env(self) -> dict[str, str]:
        """The settings that point gpusched at this market."""
        name = self.market.name.upper()
        return {f"GPUSCHED_{name}_URL": self.url, f"{name}_API_KEY": self.market.account.key}
