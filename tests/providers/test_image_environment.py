"""A job on a rental sees what `docker run IMAGE` would give it, although a login does not."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pytest

from gpusched.plugin.testing import finish, start
from gpusched.remote import environment
from gpusched.remote.access import Access
from gpusched.remote.host import Host
from gpusched.sandbox.image import Image
from tests.providers.clouds import simulated
from tests.support.sshd import ssh_servers
from tests.support.waiting import until

AWKWARD = {
    "QUOTES": 'it\'s "$(touch pwned)" `x` \\n %s café ',
    "LINES": "one\nINVENTED=two\n\n",
    "EMPTY": "",
}
SHOW = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"


def run(host, folder, command, **fields):
    start(host, folder, command, **fields)
    look = finish(host)
    assert look.exit_code == 0, look.log
    return look.log.decode()


def stocked(cloud, **host):
    cloud.market.machines.shared.image = Image(env=AWKWARD)
    cloud.market.add("0.40", gpu="L4", stock=2, **host)
    return cloud


@pytest.mark.parametrize(
    ("market", "saved"), [("vast", True), ("vast", False), ("runpod", True), ("clore", False)]
)
def test_a_job_has_the_images_variables_and_no_credential(market, saved, tmp_path):
    """Nothing is saved before Vast's start script has run, nor by that of earlier versions."""
    with simulated(market, tmp_path) as cloud:
        held, rental = stocked(cloud).buy()
        host = held.host(tmp_path)
        login = host.shell.run("env; command -v python || command -v python3", timeout_s=30)
        assert login.code
        assert b"PYTORCH_VERSION" not in login.stdout
        if market != "clore":
            until((file := cloud.sandbox.home(rental) / ".gpusched/environment").exists)
            assert file.stat().st_mode & 0o077 == 0
            (cloud.sandbox.home(rental).parent / "environ" if saved else file).unlink()

        seen = json.loads(run(host, tmp_path, SHOW, env={"PYTORCH_VERSION": "the job's"}))
        assert seen.items() >= {**AWKWARD, "PYTORCH_VERSION": "the job's"}.items()
        assert "INVENTED" not in seen
        assert rental.key not in str(seen)


def test_the_shell_of_gpusched_ssh_has_them_too(tmp_path):
    with simulated("vast", tmp_path) as cloud:
        host = stocked(cloud).buy()[0].host(tmp_path)
        run(host, tmp_path, "echo 'print(6 * 7)' >here.py")
        typed = b"python here.py; exit\n"
        shell = subprocess.run(
            host.interactive_argv(), input=typed, capture_output=True, timeout=60
        )
    assert b"42" in shell.stdout


def test_a_job_is_told_when_the_variables_cannot_be_read(tmp_path):
    with simulated("clore", tmp_path) as cloud:
        held, rental = stocked(cloud).buy()
        host = held.host(tmp_path)
        (cloud.sandbox.home(rental).parent / "environ").write_bytes(b"[listener]\0\0\0")
        assert "the image's variables cannot be read" in run(host, tmp_path, "true")


@pytest.mark.parametrize(("pam", "saved"), [("yes", True), ("no", True), ("yes", False)])
def test_behind_a_stock_sshd(pam, saved, tmp_path):
    if os.geteuid():
        pytest.skip("PAM and a process 1 of our own need root")
    image = AWKWARD | {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    image |= {"CONTAINER_API_KEY": "instance-key", "SSH_PASSWORD": "login-password"}
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env", "-i"]
    container += [*map("=".join, image.items()), "/bin/sh", "-c", '"$@"; exit', "sh"]
    with ssh_servers(settings=f"UsePAM {pam}", prefix=container) as servers:
        if saved:
            env = image | {"HOME": str(servers.home)}
            subprocess.run(["bash", "-c", environment.SAVE], env=env, check=True)
        access = Access(ssh=servers.rental(), in_image=not saved)
        host = Host(access, f"gs-{servers.target.port}", servers.identity, None)
        seen = json.loads(run(host, tmp_path, SHOW))
        host.close()
    assert seen.items() >= {**AWKWARD, "PATH": image["PATH"]}.items()
    assert not {"CONTAINER_API_KEY", "SSH_PASSWORD", "INVENTED"} & seen.keys()


@pytest.mark.parametrize("market", ["vast", "runpod"])
def test_a_machine_with_only_the_images_python_ends_itself(market, tmp_path):
    with simulated(market, tmp_path) as cloud:
        held, rental = stocked(cloud).buy()
        host = held.host(tmp_path)
        for client in ("curl", "wget"):
            (cloud.market.machines.shared.system_programs / client).unlink(missing_ok=True)
        run(host, tmp_path, "true", self_destruct=cloud.provider.self_destruct)
        host.self_destruct_now()
        until(lambda: rental.reason == "self", what="the machine to end itself")


@pytest.mark.parametrize("market", ["vast", "runpod"])
def test_an_image_with_a_home_of_its_own_is_kept_while_it_works_and_ends_itself(market, tmp_path):
    (home := tmp_path / "image-home").mkdir()
    with simulated(market, tmp_path) as cloud:
        offer = stocked(cloud).offer()
        cloud.market.machines.shared.image = Image(env={"HOME": str(home)})
        held, busy = cloud.buy(offer, label="gs-busy", start_within_s=7)
        host = held.host(tmp_path)
        said = run(host, tmp_path, "echo $HOME", self_destruct=cloud.provider.self_destruct)
        _, forgotten = cloud.buy(offer, start_within_s=7)

        until(lambda: forgotten.reason == "self", what="the watchdog")
        assert (busy.state, said) == ("running", f"{home}\n")

        (home / ".gpusched/vast-instance").write_text(f"{busy.id} {busy.key}\n")  # they share it
        host.self_destruct_now()
        until(lambda: busy.reason == "self", what="the machine to end itself")


def test_pip_installs_for_one_machine_only(tmp_path):
    wheel = tmp_path / "rehearsed-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("rehearsed.py", "")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: rehearsed\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"rehearsed-1.dist-info/{name}", text)
    with simulated("vast", tmp_path) as cloud:
        offer = stocked(cloud).offer()
        first, second = (cloud.buy(offer, label=name)[0].host(tmp_path) for name in "ab")
        setup = f"pip install --no-index {wheel}"
        run(first, tmp_path, "python -c 'import rehearsed, psutil'", setup=setup)
        assert "No module" in run(second, tmp_path, "! python -c 'import rehearsed'")
    assert find_spec("rehearsed") is None


def test_a_virtual_machine_has_a_bare_python3(tmp_path):
    with simulated("gcp", tmp_path) as cloud:
        host = stocked(cloud).buy()[0].host(tmp_path)
        command = "! command -v python && ! python3 -c 'import psutil' && nvidia-smi"
        assert "No module" in run(host, tmp_path, command)
