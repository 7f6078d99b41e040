"""A TCP proxy in front of a server, which counts traffic and can break it."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

_BLOCK = 1 << 16


def reply(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    head = f"HTTP/1.1 {status} Error\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"{head}\r\n\r\n{body}".encode()


class Gateway:
    """Callers are "machine", by the agent's User-Agent, or else "worker".

    `refuse(caller, data)` sees all that a caller sends. It returns None to pass it on, or else
    the bytes to answer with before hanging up.
    """

    def __init__(self, upstream_port):
        self._upstream = ("127.0.0.1", upstream_port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port, self._lock = self._listener.getsockname()[1], threading.Lock()
        self.reset()

    def reset(self):
        self.refuse = lambda caller, data: None
        self.traffic = Counter()
        self.mbps = {}  # by caller, for all its connections together
        self.cuts, self.cut_after = 0, 0  # so many of the machine's connections break after so much
        self._free_at = Counter()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            head = client.recv(_BLOCK, socket.MSG_PEEK)
            caller = "machine" if b"User-Agent: gpusched" in head else "worker"
            replies = threading.Thread(target=self._carry, args=[caller, server, client, False])
            replies.daemon = True
            replies.start()
            self._carry(caller, client, server, True)
            replies.join()

    def _carry(self, caller, source, target, is_request):
        carried = 0
        with suppress(OSError):
            while data := source.recv(_BLOCK):
                if is_request and (answer := self.refuse(caller, data)) is not None:
                    source.sendall(answer)
                    break
                carried += len(data)
                with self._lock:
                    if caller == "machine" and self.cuts and carried > self.cut_after:
                        self.cuts -= 1
                        break
                    self.traffic[caller] += len(data)
                    now, mbps = time.monotonic(), self.mbps.get(caller, float("inf"))
                    free_at = max(self._free_at[caller], now) + len(data) * 8e-6 / mbps
                    self._free_at[caller] = free_at
                if free_at > now:
                    time.sleep(free_at - now)
                target.sendall(data)
        for each in (source, target):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
