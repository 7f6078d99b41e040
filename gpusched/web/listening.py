"""Where the dashboard and Flower may listen."""

import errno
import socket
from collections.abc import Callable

from gpusched.errors import InputError
from gpusched.text import is_loopback


class PortTaken(InputError):
    pass


def split_logins(logins: str) -> list[str]:
    """A space after a comma is no part of the next name."""
    return [each.lstrip() for each in logins.split(",")]


def require_login(
    address: str, logins: str | None, variable: str, has_users: Callable[[], bool] = bool
) -> None:
    if logins and not all(all(each.partition(":")) for each in split_logins(logins)):
        raise InputError(f"{variable}: write it as user:password, with commas only between logins")
    if not is_loopback(address) and not logins and not has_users():
        raise InputError(
            f"address: {address!r} is reachable from other machines; set {variable}=user:password"
        )


def bind(address: str, port: int, port_option: str) -> socket.socket:
    """Does not listen: a socket that only checks a port would accept clients and reset them."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    bound = socket.socket(family, proto=socket.IPPROTO_TCP)  # or asyncio leaves Nagle's delay on
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if bound.family == socket.AF_INET6:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    try:
        bound.bind((address, port))
        return bound
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            raise PortTaken(f"port {port} is in use; choose another with {port_option}") from None
        raise InputError(f"address: cannot listen on {address}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
