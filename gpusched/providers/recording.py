"""Lets a caller see the HTTP calls that adapters make on its thread."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import requests


@dataclass(frozen=True, repr=False)
class Exchange:
    """One call as it happened, secrets included."""

    provider: str
    method: str
    path: str
    params: Mapping[str, Any] | None
    json: Any
    headers: Mapping[str, str]
    response: requests.Response | None  # None: there was no usable answer


_listener: ContextVar[Callable[[Exchange], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Exchange], None]) -> Iterator[None]:
    """The listener must not raise, or the adapter would lose the reply."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(exchange: Exchange) -> None:
    if listener := _listener.get():
        listener(exchange)
