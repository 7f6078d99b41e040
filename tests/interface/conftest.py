import sys

import pytest

from gpusched import cli


@pytest.fixture(params=["local", "http"])
def both_ways(request):
    """Runs a test that uses `here` twice: on a stack of its own, and as a server's member."""
    return request.param


@pytest.fixture
def here(request, make_stack, make_server, monkeypatch):
    """A stack whose settings and folder are this process's own."""
    from gpusched.client import producer

    def enter(*arguments, **options):
        if "both_ways" in request.fixturenames and request.getfixturevalue("both_ways") == "http":
            stack = make_server(*arguments, **options).user("ada", pools="local")
        else:
            stack = make_stack(*arguments, **options)
        for name, value in stack.own_env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(stack.work)
        producer._backend_of.cache_clear()
        return stack

    yield enter
    producer._backend_of.cache_clear()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpusched", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
