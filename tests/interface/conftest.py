import sys

import pytest

from gpusched import cli


@pytest.fixture
def here(make_stack, monkeypatch):
    """A stack whose settings and folder are this process's own."""
    from gpusched.client import producer

    def enter(*arguments, **options):
        stack = make_stack(*arguments, **options)
        for name, value in stack.own_env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(stack.work)
        producer._caller_of.cache_clear()
        return stack

    yield enter
    producer._caller_of.cache_clear()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpusched", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
