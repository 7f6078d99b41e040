"""Runs on each node after its setup, and returns once all nodes have reached each other.

It prints the network interface that leads to the others. It is sent to the machine as one file,
so it uses only the standard library, and no syntax that Python 3.6 lacks.
"""

import fcntl
import os
import select
import socket
import struct
import sys
import time
from contextlib import suppress

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_REMINDER_S = 30


def _interface_of(address: str) -> str:
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(any_socket, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return ""


def _greet(host: str, port: int, greeting: str) -> str:
    """Returns our own address on that route, or "" if nobody listens there."""
    with suppress(OSError), socket.create_connection((host, port), 2) as link:
        link.sendall(greeting.encode())
        return str(link.getsockname()[0])
    return ""


def _greetings(listener: socket.socket) -> "set[str]":
    heard = set()  # type: set[str]
    while select.select([listener], [], [], 0 if heard else 0.2)[0]:
        with suppress(OSError), listener.accept()[0] as link:
            link.settimeout(2)
            heard.add(link.recv(100).decode("ascii", "replace"))
    return heard


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("", port))
    except OSError as error:
        sys.exit(f"gpusched: port {port}: {error.strerror}; set MASTER_PORT in env to another")
    listener.listen(128)
    return listener


def main(token: str, wait_s: float, status_file: str) -> None:
    """`status_file` names a node that this one has not reached, for the workers."""
    hosts, rank = os.environ["GPUSCHED_NODE_IPS"].split(), int(os.environ["GPUSCHED_NODE_RANK"])
    ports = [int(os.environ["MASTER_PORT"]) + 1 + each for each in range(len(hosts))]
    ungreeted = [each for each in range(len(hosts)) if each != rank]
    unheard = {f"{token} {each}" for each in ungreeted}
    began = reminded = time.monotonic()
    listener, own_address = _listen(hosts[rank], ports[rank]), ""
    while ungreeted or unheard:
        for peer in list(ungreeted):
            address = _greet(hosts[peer], ports[peer], f"{token} {rank}")
            if address:
                own_address = address
                ungreeted.remove(peer)
        unheard -= _greetings(listener)
        with open(status_file, "w") as status:
            status.writelines(f"node {n} at {hosts[n]} port {ports[n]}" for n in ungreeted[:1])
        if time.monotonic() - began > wait_s:
            sys.exit(f"gpusched: the other nodes were not ready within {wait_s:.0f} s")
        if time.monotonic() - reminded > _REMINDER_S:
            reminded = time.monotonic()
            print("gpusched: waiting for the other nodes to finish their setup", file=sys.stderr)
    print(_interface_of(own_address))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3])
