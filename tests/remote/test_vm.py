"""What podman cannot show: a machine without Docker, and Docker's own error messages."""

import shutil

import pytest

from gpusched.placement.offer import Offer
from gpusched.remote import vm
from gpusched.remote.access import Access, Container
from gpusched.remote.host import Host
from gpusched.spec import parse_job
from tests.remote.conftest import program
from tests.support.waiting import until

BASICS = "sh cat mkdir mv rm sleep wc tail df awk env chmod"
DAEMON = "Error response from daemon: "


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """All that is on the PATH, so that no real sudo, apt-get or docker can run."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in BASICS.split():
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path))
    return folder


def outcome(gpu="L4", login=None):
    host = Host(Access(ssh=None), "order", None, None)
    spec = parse_job({"command": "true", "image": "me/mine:1", "disk_gb": 0.001})
    offer = Offer(provider="gcp", id="1", gpu=gpu, gpu_count=int(bool(gpu)))
    return until(lambda: vm.poll_container(host, spec, offer, login))


@pytest.mark.parametrize(
    ("gpu", "packages"),
    [("L4", ["nvidia-container-toolkit", "docker.io"]), (None, ["docker.io"])],
)
def test_docker_is_installed_where_it_is_missing(programs, tmp_path, gpu, packages):
    program(programs, "packaged", 'echo "$*" >>~/calls; [ "$1" != start ]')
    program(
        programs,
        "apt-get",
        f"""
        for last; do :; done
        echo "$last" >>~/installed
        [ "$last" != docker.io ] || mv {programs}/packaged {programs}/docker
        """,
    )
    assert outcome(gpu) == Container(name="order", sudo=False)
    assert (tmp_path / "installed").read_text().split() == ["update", *packages]
    assert ("--gpus all" in (tmp_path / "calls").read_text()) == bool(gpu)


@pytest.mark.parametrize(
    ("verb", "error", "blame"),
    [
        ("pull", DAEMON + "manifest for me/mine:1 not found: manifest unknown", "image"),
        ("pull", DAEMON + "pull access denied for me/mine, repository does not exist", "image"),
        ("pull", DAEMON + 'Head "https://ghcr.io/v2/me/mine/manifests/1": denied', "image"),
        ("pull", "invalid reference format: repository name must be lowercase", "image"),
        ("login", DAEMON + "unauthorized: incorrect username or password hunter2", "image"),
        ("run", 'exec: "sh": executable file not found in $PATH: unknown', "image"),
        ("pull", "no matching manifest for linux/arm64/v8 in the list: not found", "fit"),
        ("pull", "failed to register layer: write /opt/x: no space left on device", "fit"),
        ("run", "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13", "fit"),
        ("exec", "exec /bin/sh: exec format error", "fit"),
        ("pull", DAEMON + "toomanyrequests: You have reached your pull rate limit", "machine"),
        ("pull", DAEMON + "dial tcp: lookup ghcr.io: no such host", "machine"),
        ("run", 'exec: "nvidia-container-runtime-hook": executable file not found', "machine"),
        ("version", "permission denied while trying to connect to the Docker daemon", "machine"),
    ],
)
def test_a_failure_is_blamed_rightly_and_leaves_no_login(programs, tmp_path, verb, error, blame):
    (tmp_path / "error").write_text(error)
    script = f"""
        [ "$1" != --config ] || {{ cat >>"$2/config.json"; shift 2; }}
        [ "$1" != {verb} ] || {{ cat ~/error >&2; exit 1; }}
        [ "$1" != start ]
    """
    program(programs, "docker", script)
    first, second = (outcome(login=("me", "hunter2")) for _ in range(2))
    assert (first.blame, first.tries, second.tries) == (blame, 1, 2)
    assert error.replace("hunter2", "***") in first.detail
    assert not list(tmp_path.rglob("config.json"))
