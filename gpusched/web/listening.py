"""Where the dashboard and Flower may listen."""

import errno
import socket
from ipaddress import ip_address

from gpusched.errors import InputError


class PortTaken(InputError):
    pass


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def require_login(address: str, logins: str | None, variable: str) -> None:
    if logins and not all(all(each.partition(":")) for each in logins.split(",")):
        raise InputError(f"{variable}: write it as user:password, with commas only between logins")
    if not is_loopback(address) and not logins:
        raise InputError(f"address: {address!r} is open to others; set {variable}=user:password")


def listen(address: str, port: int, port_option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTaken(f"port {port} is in use; choose another with {port_option}") from None
        raise InputError(f"address: cannot listen on {address}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
