"""The shell that runs inside a pod, really run."""

import getpass
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from gpusched.plugin.testing import PRIVATE_KEY, PUBLIC_KEY, start
from gpusched.providers.runpod.scripts import start_command
from gpusched.remote.access import Access, SshTarget
from gpusched.remote.environment import load_image
from gpusched.remote.identity import Identity
from gpusched.remote.shell import Shell
from tests.providers.clouds import simulated
from tests.support.needs import need
from tests.support.servers import free_port
from tests.support.waiting import until


@pytest.fixture
def cloud(tmp_path):
    with simulated("runpod", tmp_path) as cloud:
        cloud.market.add("0.40", stock=2)
        yield cloud


def only(folder, *programs):
    """A PATH with just these programs."""
    folder.mkdir()
    for program in programs:
        (folder / program).symlink_to(sys.executable if program == "python3" else need(program))
    return str(folder)


@pytest.mark.parametrize("client", ["curl", "python3"])
@pytest.mark.parametrize(
    ("quirks", "state", "calls"),
    [
        (set(), "ended", 1),
        ({"pod-key-cannot-destroy"}, "stopped", 2),
        ({"pod-key-cannot-destroy", "pod-key-cannot-stop"}, "ended", 3),
    ],
)
def test_a_pod_ends_itself_with_whatever_its_key_allows(
    cloud, tmp_path, client, quirks, state, calls
):
    _, rental = cloud.buy()
    cloud.market.quirks |= quirks
    path = only(tmp_path / "bin", client)
    env = rental.onstart_env | {"PATH": path}
    subprocess.run([shutil.which("sh"), "-c", cloud.provider.self_destruct], env=env, check=True)
    assert (rental.state, rental.reason) == (state, "self")
    assert len(cloud.ledger.calls(operation="delete")) == calls


def test_the_runner_ends_the_pod_when_nobody_comes(cloud, tmp_path):
    held, rental = cloud.buy()
    ending = {"self_destruct": cloud.provider.self_destruct, "self_destruct_after_s": 1}
    start(held.host(tmp_path), tmp_path, "true", **ending)
    until(lambda: rental.state == "ended", what="the pod to end itself")
    assert rental.reason == "self"


def test_an_image_without_sshd_gets_one_and_saves_its_environment_for_logins(tmp_path):
    port, home, log = free_port(), tmp_path / "home", tmp_path / "log"
    home.mkdir()
    programs = ("sh", "base64", "sleep", "mkdir", "env", "mv", "ssh-keygen", "cp")
    path = only(tmp_path / "bin", *programs)
    # The "package" is this computer's sshd, kept to loopback and to the test's own home.
    confined = f"-o ListenAddress=127.0.0.1:{port} -o PidFile=none -o StrictModes=no"
    confined += f" -o AuthorizedKeysFile={home}/.ssh/authorized_keys"
    sshd = need("sshd", package="openssh-server")
    for file, text in {
        tmp_path / "package": f'exec {sshd} "$@" {confined}',
        tmp_path / "bin" / "apt-get": f'[ "$1" = update ] || cp {tmp_path}/package {path}/sshd',
    }.items():
        file.write_text(f"#!/bin/sh\n{text}\n")
        file.chmod(0o755)
    argv = shlex.split(start_command("http://127.0.0.1:9", "gs-1", 600))
    # Hide this computer's sshd, so that the script has to install one.
    argv[2] = argv[2].replace("base64 -d", f"base64 -d | {need('sed')} s,/usr/sbin,/dev/null,")
    env = {"PATH": path, "HOME": str(home), "PUBLIC_KEY": PUBLIC_KEY, "CONDA_DIR": "/opt/conda"}
    with log.open("w") as output:
        pod = subprocess.Popen(argv, env=env, stderr=output, start_new_session=True)
    try:
        until(lambda: "Server listening" in log.read_text(), 20, log.read_text)
        target = SshTarget(host="127.0.0.1", port=port, user=getpass.getuser())
        shell = Shell(target, Identity(PRIVATE_KEY, tmp_path / "identity"), f"gs-{port}", None)
        script = f'HOME={home}\n{load_image(Access(ssh=target))}echo "$CONDA_DIR $PATH"'
        assert shell.run(script, timeout_s=20).stdout.decode() == f"/opt/conda {path}\n"
        shell.close()
    finally:
        os.killpg(pod.pid, signal.SIGKILL)
        pod.wait()
