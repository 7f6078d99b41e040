import dataclasses
import os
import subprocess
import threading

import psutil
import pytest

from gpusched.remote import channel, identity
from gpusched.remote.access import SshTarget
from gpusched.remote.errors import (
    Aborted,
    HostKeyChanged,
    InvalidResponse,
    RemoteError,
    Unreachable,
)
from gpusched.remote.shell import Shell
from gpusched.remote.transports import openssh
from tests.support.needs import need
from tests.support.servers import free_port
from tests.support.sshd import ssh_servers
from tests.support.waiting import until


@pytest.fixture
def shells():
    made = []

    def make(target, key=None, label="order", host_key=None, abort=None):
        made.append(Shell(target, key, label, host_key, abort))
        return made[-1]

    yield make
    for shell in made:
        shell.close()


def say_hello(shell):
    return shell.run("echo hello", timeout_s=20).stdout


@pytest.mark.parametrize("route", ["local", "rental", "own", "jump", "alias"])
def test_script_input_output_and_status_pass_unchanged(servers, shells, route):
    target = {
        "local": None,
        "rental": servers.rental(),
        "own": servers.own_host(),
        "jump": servers.own_host(jump=True),
        "alias": SshTarget(host="target", own_host=True, config_file=str(servers.config_file)),
    }[route]
    data = os.urandom(300_000)
    script = "printf %s 'a\\n\n!é%s'; cat; echo oh >&2; exit 7"
    done = shells(target, servers.identity).run(script, timeout_s=20, stdin=data)
    assert (done.code, done.stdout, done.stderr) == (7, "a\\n\n!é%s".encode() + data, "oh\n")


def test_shells_of_one_label_share_a_connection_until_closed(shells):
    with ssh_servers() as own:
        for _ in range(3):
            shell = shells(own.own_host(jump=True))
            assert say_hello(shell) == b"hello\n"
        assert len(own.target.connections()) == len(own.jump.connections()) == 1
        shell.close()
        until(lambda: not own.target.connections() and not own.jump.connections())


def test_no_connection_is_kept_past_the_cap_or_for_a_machine_seldom_called(shells, monkeypatch):
    with ssh_servers() as own:
        shell = shells(own.rental(), own.identity)
        with monkeypatch.context() as patch:
            patch.setattr(openssh, "MAX_OPEN_CONNECTIONS", 0)
            assert say_hello(shell) == b"hello\n"
            assert own.target.public_key.startswith(shell.transport.pin_host_key())
        until(lambda: not own.target.connections(), timeout=20)

        os.utime(shell.transport._config, (0, 0))
        assert say_hello(shell) == b"hello\n"
        until(lambda: not own.target.connections(), timeout=20)

        say_hello(shell)
        assert len(own.target.connections()) == 1


def test_host_key_is_pinned_per_order(shells):
    with ssh_servers() as own:
        first = shells(own.rental(), own.identity, "first")
        say_hello(first)
        pinned = first.transport.pin_host_key()
        assert own.target.public_key.startswith(pinned)

        own.target.stop()
        own.target.change_key()
        own.target.start()
        for same_order in (first, shells(own.rental(), own.identity, "first", pinned)):
            with pytest.raises(HostKeyChanged):
                say_hello(same_order)
        assert say_hello(shells(own.rental(), own.identity, "second")) == b"hello\n"
        with pytest.raises(HostKeyChanged):  # even though a connection is open
            say_hello(shells(own.rental(), own.identity, "second", pinned))


def test_login_shell_may_be_tcsh_and_may_chatter(shells):
    forced = f"""ForceCommand printf Welcome; exec {need("tcsh")} -fc "$SSH_ORIGINAL_COMMAND" """
    with ssh_servers(settings=forced) as own:
        shell = shells(own.rental(), own.identity)
        assert shell.run("x='a!b'\necho $x; cat", timeout_s=20, stdin=b"c").stdout == b"a!b\nc"
        typed = subprocess.run(
            shell.interactive_argv('read x; echo "it\'s $x!"'),
            input=b"me\n",
            capture_output=True,
            timeout=20,
        )
        assert typed.stdout.endswith(b"it's me!\n")


def test_rental_gets_no_agent(servers, shells):
    argv = shells(servers.rental(), servers.identity).interactive_argv("true")
    settings = subprocess.check_output([argv[0], "-G", *argv[1:]], text=True).splitlines()
    assert {"forwardagent no", "identityagent none"} <= set(settings)


def test_refused_key_and_closed_port_are_unreachable(servers, shells, tmp_path):
    stranger = identity.Identity(identity.generate()[0], tmp_path)
    with pytest.raises(Unreachable, match="Permission denied"):
        say_hello(shells(servers.rental(), stranger))
    assert stranger.key_file().stat().st_mode & 0o777 == 0o600
    assert "PRIVATE" not in repr(stranger)
    closed = dataclasses.replace(servers.rental(), port=free_port())
    with pytest.raises(Unreachable, match="refused"):
        say_hello(shells(closed, servers.identity))


@pytest.mark.parametrize("name", ["-V", "a b", "a;b", "a\nb", ""])
def test_a_host_name_cannot_be_an_option(servers, shells, name):
    with pytest.raises(RemoteError, match="not a host"):
        shells(SshTarget(host=name), servers.identity).interactive_argv("true")


def test_timeout_ends_the_script(tmp_path):
    with pytest.raises(Unreachable, match="in time"):
        Shell(None, None, "x", None).run(f"echo $$ >{tmp_path}/pid; sleep 60", timeout_s=0.5)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("flood", ["yes", "yes >&2"])
def test_endless_output_is_refused(servers, shells, flood):
    with pytest.raises(InvalidResponse):
        shells(servers.rental(), servers.identity).run(flood, timeout_s=30, max_output=1000)


@pytest.mark.parametrize("script", ["sleep 60", "while echo; do sleep 0.05; done"])
def test_stalled_or_trickling_transfer_ends(monkeypatch, script):
    monkeypatch.setattr(channel, "STALL_S", 0.3)
    with (
        pytest.raises(Unreachable, match="stalled"),
        Shell(None, None, "x", None).stream(script) as c,
    ):
        c.finish()


def test_abort_ends_a_blocked_write():
    abort = threading.Event()
    with Shell(None, None, "x", None, abort).stream("sleep 60") as stream:
        threading.Timer(0.1, abort.set).start()
        with pytest.raises(Aborted):
            stream.write(bytes(8 << 20))
