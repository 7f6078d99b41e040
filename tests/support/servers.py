"""Private PostgreSQL and Redis servers on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.support.needs import need
from tests.support.waiting import until

_reservations = []


def free_port():
    """A TCP port below the system's ephemeral range that no other test process is given.

    This process reserves it by holding the UDP port of the same number.
    """
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    _reservations.append(reservation)
    if len(_reservations) > 100:
        _reservations.pop(0).close()
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(address := ("127.0.0.1", 10_000 + secrets.randbelow(22_000)))
            reservation.bind(address)
            return address[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Server:
    process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Redis(_Server):
    """Keeps nothing, so it comes back empty after `stop` and `start`."""

    def __init__(self):
        self.program = need("redis-server")
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="redis-"))
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [self.program, *options], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        until(lambda: is_listening(self.port), what="Redis")

    def stop(self):
        self.process.kill()
        self.process.wait()


class Postgres(_Server):
    """`durable` turns fsync on, as benchmarks should."""

    def __init__(self, durable=False):
        self.bin = Path(need("initdb", "postgresql")).resolve().parent
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="postgres-"))
        self.durable = durable
        # It refuses to run as root.
        self.as_user = {"user": "nobody", "cwd": self.folder} if os.geteuid() == 0 else {}
        if self.as_user:
            shutil.chown(self.folder, "nobody")
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self.bin / "initdb", "-D", self.folder / "data", *options],
            check=True,
            stdout=subprocess.DEVNULL,
            **self.as_user,
        )

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "200"]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [self.bin / "postgres", "-D", self.folder / "data", *options]
                + ([] if self.durable else ["-F"]),
                stderr=log,
                **self.as_user,
            )
        until(self._answers, what=(self.folder / "log").read_text)

    def _answers(self):
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
