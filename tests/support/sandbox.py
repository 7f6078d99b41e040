"""Reaching sandbox machines, replaying recorded replies, and watching adapters' pace."""

import json
import subprocess
from contextlib import contextmanager
from threading import Thread

import psutil
from werkzeug import Response
from werkzeug.serving import make_server

from gpusched.plugin.testing import PRIVATE_KEY
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.remote.identity import Identity
from tests.support.needs import need


def ssh_argv(folder, port, *options, user="root", private_key=PRIVATE_KEY):
    """Plain OpenSSH, with host keys remembered by address in `folder`."""
    settings = [
        "BatchMode=yes",
        "IdentitiesOnly=yes",
        "IdentityAgent=none",
        "LogLevel=ERROR",
        "StrictHostKeyChecking=accept-new",
        "GlobalKnownHostsFile=/dev/null",
        f"UserKnownHostsFile={folder}/known_hosts",
    ]
    key_file = Identity(private_key, folder / "identity").key_file()
    argv = [need("ssh", package="openssh-client"), "-F", "/dev/null", "-i", str(key_file)]
    argv += [f"-o{setting}" for setting in settings]
    return [*argv, *options, "-p", str(port), f"{user}@127.0.0.1"]


def ssh(folder, port, command, stdin=b"", **login):
    argv = [*ssh_argv(folder, port, **login), command]
    return subprocess.run(argv, input=stdin, capture_output=True, timeout=60)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class NotingRateLimiter(NoRateLimiter):
    def __init__(self):
        super().__init__()
        self.taken = []
        self.held = {}

    def take(self, bucket, gap_s, *, urgent=False):
        self.taken.append((bucket, gap_s, urgent))

    def hold(self, bucket, seconds):
        self.held[bucket] = seconds


@contextmanager
def replaying(replies):
    """A loopback server's address. `replies` maps a path to JSON, or to (JSON, status)."""

    def app(environ, start_response):
        reply = replies.get(environ["PATH_INFO"], ({}, 404))
        body, status = reply if isinstance(reply, tuple) else (reply, 200)
        return Response(json.dumps(body), status)(environ, start_response)

    server = make_server("127.0.0.1", 0, app)
    thread = Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
