"""Kombu's filesystem transport, made safe against kills and quiet when idle.

Kombu's own writes a message in place, so a reader can take it half written, and it finds new
messages by polling. Here a message appears by rename, and its writer rings a FIFO. When the disk
is full, the message itself goes through that FIFO to a reader that is up.
"""

import json
import os
import select
import time
import uuid
from collections import defaultdict, deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps, loads

LONGEST_WAIT_S = 0.5  # another reader may have swallowed the ring
LONGEST_WHOLE_WRITE = 4096  # on Linux; a longer one to a FIFO may be mixed with another


def transport_options(folder: Path) -> dict[str, str]:
    (folder / "control").mkdir(parents=True, exist_ok=True)
    return {"data_folder_in": str(folder), "control_folder": str(folder / "control")}


@lru_cache(maxsize=64)
def _queue_folder(root: str, queue: str) -> Path:
    return Path(root, "queues", queue.replace("/", "_"))


class Channel(filesystem.Channel):  # type: ignore[misc]
    def folder(self, queue: str) -> Path:
        return _queue_folder(self.data_folder_in, queue)

    def _new_queue(self, queue: str, **options: Any) -> None:
        self.folder(queue).mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(self.folder(queue) / ".bell", 0o600)

    def _put(self, queue: str, payload: Any, **options: Any) -> None:
        folder = self.folder(queue)
        if not folder.exists():
            self._new_queue(queue)
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        text = dumps(payload)
        try:
            (folder / f".{name}").write_text(text)
            os.rename(folder / f".{name}", folder / name)
        except OSError:
            (folder / f".{name}").unlink(missing_ok=True)
            if len(text) >= LONGEST_WHOLE_WRITE or not self._ring(queue, text):
                raise
        else:
            self._ring(queue)

    def _put_fanout(self, exchange: str, payload: Any, routing_key: str, **options: Any) -> None:
        # A killed Flower leaves its queue bound, where events would pile up for ever.
        for binding in self.get_table(exchange):
            if self._ring(binding.queue):
                self._put(binding.queue, payload)

    def _ring(self, queue: str, message: str = "") -> bool:
        """Whether anyone listens."""
        try:
            bell = os.open(f"{self.folder(queue)}/.bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(bell, f"{message}\n".encode())
        os.close(bell)
        return True

    def _waiting(self, queue: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.folder(queue)) if name[0] != ".")
        return []

    def _get(self, queue: str) -> Any:
        while passed := self.connection.passed[queue]:
            with suppress(json.JSONDecodeError):
                return loads(passed.popleft())
        for name in self._waiting(queue):
            message = self.folder(queue) / name
            # Whoever unlinks it has it. One cut short by a power failure is dropped.
            with suppress(FileNotFoundError, json.JSONDecodeError):
                text = message.read_text()
                message.unlink()
                return loads(text)
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._waiting(queue))

    def _purge(self, queue: str) -> int:
        names = self._waiting(queue)
        for name in names:
            (self.folder(queue) / name).unlink(missing_ok=True)
        return len(names)

    def basic_consume(self, queue: str, *arguments: Any, **options: Any) -> Any:
        self._new_queue(queue)
        bells = self.connection.bells
        if queue not in bells:
            bells[queue] = os.open(self.folder(queue) / ".bell", os.O_RDWR | os.O_NONBLOCK)
        return super().basic_consume(queue, *arguments, **options)


class Transport(filesystem.Transport):  # type: ignore[misc]
    Channel = Channel

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.bells: dict[str, int] = {}
        self.passed: dict[str, deque[bytes]] = defaultdict(deque)  # read from the bells

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        give_up_at = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            with suppress(Empty):
                self.cycle.get(self._deliver, timeout=timeout)
                return
            wait_s = min(give_up_at - time.monotonic(), LONGEST_WAIT_S)
            if wait_s <= 0:
                raise TimeoutError
            queues = {bell: queue for queue, bell in self.bells.items()}
            for bell in select.select(list(queues), [], [], wait_s)[0]:
                with suppress(BlockingIOError):
                    self.passed[queues[bell]] += filter(None, os.read(bell, 65536).splitlines())

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        while self.bells:
            os.close(self.bells.popitem()[1])
