import secrets
from concurrent.futures import ThreadPoolExecutor

import psutil
from pydantic import TypeAdapter

from gpusched.plugin.testing import Held, finish, purchase_of, start
from gpusched.providers.registry import open_pool
from gpusched.settings.providers import Pool
from tests.support.waiting import until

# Runs `touch` if any shell takes it for code.
AWKWARD = "a b'c\"d;`touch pwned` %j,e:f"


def pool(**fields):
    return TypeAdapter(Pool).validate_python(fields)


def login(servers, jump=True):
    """The keys of a pool that reaches the test server."""
    target = servers.own_host(jump)
    keys = {name: getattr(target, name) for name in ("user", "port", "key_file", "jump")}
    return {**keys, "ssh_config": target.config_file}


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class Sleeper:
    """A command that can be found by its arguments, since process ids differ inside a cluster."""

    def __init__(self):
        self._argv = ["sleep", f"200.{secrets.randbelow(10**9)}"]
        self.command = " ".join(self._argv)

    def processes(self):
        return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == self._argv]


class Bench:
    """Runs jobs on providers, and ends them after the test."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.root = folder / "root"
        self._monkeypatch = monkeypatch
        self._held = []

    def on(self, cluster, **fields):
        if "host" not in fields:
            self._monkeypatch.setenv("PATH", cluster.env()["PATH"])
        return open_pool("lab", pool(**{"type": cluster.type, "folder": str(self.root), **fields}))

    def stand_in(self, name, body):
        """Put a program in front of the one of this name."""
        program(self.folder / "front" / name, body)
        self._monkeypatch.setenv("PATH", str(self.folder / "front"), prepend=":")

    def buy(self, provider, offer=None, **job):
        offer = offer or provider.offers([]).offers[0]
        self._held.append(Held.buy(provider, purchase_of(offer, **job)))
        return self._held[-1]

    def start(self, held, command, **run):
        host = held.host(self.folder)
        start(host, self.folder, command, **run)
        return host

    def run(self, provider, command, offer=None, **job):
        return finish(self.start(self.buy(provider, offer, **job), command))

    def sleep(self, held, form="SLEEP", **run):
        sleeper = Sleeper()
        host = self.start(held, form.replace("SLEEP", sleeper.command), **run)
        until(sleeper.processes, what=held.now)
        return host, sleeper

    def end_all(self):
        held, self._held = self._held, []
        with ThreadPoolExecutor() as threads:
            list(threads.map(Held.end, held))


def reaches(held, state):
    def there():
        return (machine := held.now()).state == state and machine

    return until(there, what=held.now)
