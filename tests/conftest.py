import json
import os
import signal
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from gpusched.sandbox import Sandbox
from tests.support import servers
from tests.support.forkserver import ForkServer
from tests.support.gateway import Gateway
from tests.support.quick import Quick
from tests.support.s3 import Place, Seaweed
from tests.support.stack import Stack, isolated_environment
from tests.support.team import Server

# A shell ignores SIGINT for what it runs in the background, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise SIGHUP under `nohup`. A handler that does nothing is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip what starts a process or a server")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds, so --quick skips it")
    if config.getoption("quick"):
        config.pluginmanager.register(Quick())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, tests that share a fixture run in one process, which makes it once.

    All others go singly to whichever process is free.
    """
    for item in items:
        scopes = {each[-1].scope for each in item._fixtureinfo.name2fixturedefs.values()}
        if "package" in scopes:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        elif scopes & {"module", "class"}:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.fixture(autouse=True, scope="session")
def no_real_settings(tmp_path_factory):
    """No test can see the developer's keys or home, or reach a real market by default."""
    clean = isolated_environment() | {"GPUSCHED_HOME": str(tmp_path_factory.mktemp("home"))}
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - clean.keys():
            patch.delenv(name)
        for name, value in clean.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True, scope="session")
def forked_workers(no_real_settings):
    with ForkServer(isolated_environment()) as Stack.fork_server:
        yield


@pytest.fixture(autouse=True)
def own_environment():
    """A command that a test runs in this process may set variables for what it would start."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as server, Gateway(server.port) as gateway:
        yield server, gateway


@pytest.fixture
def s3(seaweed, own_environment):
    """While the test runs, this process's environment points at it."""
    place = Place(*seaweed)
    os.environ.update(place.env)
    yield place
    place.gateway.reset()


@pytest.fixture
def redis():
    with servers.Redis() as server:
        yield server


@pytest.fixture
def markets(tmp_path):
    with Sandbox(tmp_path / "markets") as sandbox:
        yield sandbox


@pytest.fixture
def make_stack(request, tmp_path):
    """`production=True` puts it on PostgreSQL and Redis. Nothing runs until `.start()`."""
    made = []

    def make(env=None, production=False, **settings):
        if production:
            settings["database_url"] = request.getfixturevalue("postgres").new_database()
            settings["broker_url"] = request.getfixturevalue("redis").url
        stack = Stack(tmp_path / f"stack{len(made)}", env, **settings)
        made.append(stack)
        request.addfinalizer(stack.close)
        return stack

    return make


@pytest.fixture
def make_server(make_stack):
    """Takes what `make_stack` takes. No worker runs until `.stack.start()`."""
    with ExitStack() as exits:
        yield lambda *given, **named: exits.enter_context(Server(make_stack(*given, **named)))


@pytest.fixture(params=["embedded", "production"])
def production(request):
    return request.param == "production"


@pytest.fixture
def inbox():
    """Receives Apprise's JSON. While `answering` is clear it takes calls and hangs."""
    received, answering = [], threading.Event()
    answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(body["message"].splitlines())
            answering.wait()
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.received, server.answering = received, answering
        server.url = f"json://127.0.0.1:{server.server_port}/?rto=600"
        yield server
        answering.set()
        server.shutdown()
