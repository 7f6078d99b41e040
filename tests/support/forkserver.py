"""Starts `python -m MODULE` by forking a process that has done its imports.

Importing costs a worker or a command more CPU than most tests' jobs do. What a command starts does
not come from here, and nor does `Stack.spawn`, so their tests cover a start from nothing.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress

PACKAGES = ("lifecycle", "scheduler", "periodic", "providers", "remote", "placement", "messaging")
PACKAGES += ("services", "client", "cli", "api", "web")
LIBRARIES = (
    "celery.app.amqp",
    "celery.app.control",
    "celery.apps.worker",
    "celery.beat",
    "celery.bin.celery",
    "celery.concurrency.thread",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "cryptography.hazmat.primitives.serialization",
    "fsspec",
    "kombu.transport.redis",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
)


class Forked:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, status):
        self._status, self.returncode = status, None
        self.pid = int(status.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._status.settimeout(timeout)
            try:
                self.returncode = int(self._status.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired("a forked process", timeout) from None
            self._status.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """Its process starts at the first `fork`, with the environment `env`."""

    def __init__(self, env):
        self._env, self._process = env, None

    def __enter__(self):
        self._requests, self._theirs = _socket_pair()
        return self

    def __exit__(self, *_):
        self._requests.close()
        self._theirs.close()
        if self._process:
            self._process.wait()

    def fork(self, argv, env, cwd, stdout, stderr):
        if not self._process:
            own = [sys.executable, "-PXutf8", __file__]
            self._process = subprocess.Popen(
                own, stdin=self._theirs, env=self._env, start_new_session=True
            )
            self._theirs.close()
        ours, theirs = _socket_pair()
        with theirs:
            request = json.dumps([argv, env, str(cwd)]).encode()
            socket.send_fds(
                self._requests, [request], [f.fileno() for f in (theirs, stdout, stderr)]
            )
        return Forked(ours)


def _socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _preload():
    for name in PACKAGES:
        package = importlib.import_module(f"gpusched.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with suppress(ImportError):  # an extra that is not installed
                importlib.import_module(module.name)
    for name in LIBRARIES:
        importlib.import_module(name)
    importlib.import_module("sqlalchemy.orm").configure_mappers()


def _serve(requests):
    """Returns only in a new process, whose parent reports its pid and then its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 18, 3)
        if not request:
            os._exit(0)
        status, stdout, stderr = descriptors
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.close()
            os.open(os.devnull, os.O_RDONLY)  # takes its place as standard input
            os.set_inheritable(0, True)
            os.dup2(stdout, 1), os.dup2(stderr, 2), os.close(stdout), os.close(stderr)
            if not (pid := os.fork()):
                os.close(status)
                return json.loads(request)
            try:
                os.write(status, b"%d" % pid)
                os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        os.close(status), os.close(stdout), os.close(stderr)


def main():
    gc.disable()
    _preload()
    gc.freeze()
    gc.enable()
    (module, *arguments), env, cwd = _serve(socket.socket(fileno=0))
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main()
