import os
import random
import subprocess
import time
from decimal import Decimal

import psutil
import pytest

from gpusched.plugin.testing import PUBLIC_KEY
from gpusched.remote import identity
from gpusched.remote.environment import load_container
from gpusched.sandbox import Sandbox
from tests.support.sandbox import alive, ssh, ssh_argv
from tests.support.waiting import until

QUERY = "index,name,memory.total,memory.used,utilization.gpu,compute_cap"
IN_IMAGE = load_container(or_first_process=True)
PROBES = (
    f"{IN_IMAGE}nvidia-smi --query-gpu={QUERY} --format=csv,noheader,nounits;"
    "python3 -c 'driver.cuInit(0)'; python -c 'print(6 * 7)'; df -Pk . | awk 'NR == 2 {print $4}'"
)
DAEMONS = """
setsid sleep 100 </dev/null >/dev/null 2>&1 & echo $!
env -i /bin/sleep 100 </dev/null >/dev/null 2>&1 & echo $!
sleep 100 </dev/null >/dev/null 2>&1 & echo $!
echo kept > file
"""


@pytest.fixture
def run(tmp_path):
    return lambda rental, command, **options: ssh(tmp_path, rental.ssh_port, command, **options)


def daemons(run, rental):
    pids = [int(pid) for pid in run(rental, DAEMONS).stdout.split()]
    assert [alive(pid) for pid in pids] == [True] * 3
    return pids


def test_streams_and_exit_codes_pass_through_and_traffic_is_billed(boot, run):
    rental = boot(download_price=1, upload_price=2)
    data = random.Random(1).randbytes(5_000_000)
    result = run(rental, "cat; printf oops >&2; exit 3", stdin=data)
    assert (result.returncode, result.stdout, result.stderr) == (3, data, b"oops")
    assert (rental.bytes_in, rental.bytes_out) == (5_000_000, 5_000_004)
    assert (rental.bill().download, rental.bill().upload) == (
        Decimal("0.005"),
        Decimal("0.010000008"),
    )


def test_a_command_that_ignores_its_input_still_ends(boot, run):
    assert run(boot(), "exit 4", stdin=bytes(8_000_000)).returncode == 4


def test_commands_start_at_home_with_nothing_of_our_environment(sandbox, boot, run, monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", "not-for-machines")
    rental = boot()
    lines = run(rental, "pwd; env").stdout.decode().splitlines()
    assert os.path.samefile(lines[0], sandbox.home(rental))
    assert f"HOME={sandbox.home(rental)}" in lines
    assert not [line for line in lines if "not-for-machines" in line]


def test_only_the_installed_key_and_user_get_in(boot, run):
    rental = boot()
    assert run(rental, "true").returncode == 0
    assert b"denied" in run(rental, "true", private_key=identity.generate()[0]).stderr
    assert b"denied" in run(rental, "true", user="guest").stderr


def test_a_terminal_gets_a_shell_with_job_control(sandbox, boot, tmp_path):
    rental = boot()
    argv = ssh_argv(tmp_path, rental.ssh_port, "-tt")
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as shell:
        shell.stdin.write(b"sh -c ': >begun; exec sleep 100'\n")
        shell.stdin.flush()
        until((sandbox.home(rental) / "begun").exists, what="the command")
        output, _ = shell.communicate(b"\x03test -t 0 && echo $((6 * 7)); exit 5\n", timeout=60)
    assert (shell.returncode, b"42\r\n" in output) == (5, True)


def test_a_client_that_leaves_breaks_the_pipe(boot, tmp_path):
    argv = [*ssh_argv(tmp_path, boot().ssh_port), "echo $$; exec yes"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as client:
        pid = int(client.stdout.readline())
        client.kill()
    until(lambda: not alive(pid), what="the writer to die")


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (
            {"gpu_count": 2},
            ["0, RTX 4090, 24576, 1, 0, 8.9", "1, RTX 4090, 24576, 1, 0, 8.9", "cuda ok 2 12.8"],
        ),
        (
            {"real_gpu": "it's a GT 710", "gpu_busy": True, "cuda_broken": True},
            ["0, it's a GT 710, 24576, 22118, 100, 8.9", "cuda failed cuInit returned 999"],
        ),
    ],
)
def test_the_machine_shows_its_real_hardware(boot, run, host, expected):
    lines = run(boot(disk_gb=30, **host), PROBES).stdout.decode().splitlines()
    assert lines == [*expected, "42", str(30 * 1024**2)]


def test_a_slow_link_is_really_slow(boot, run):
    rental = boot(real_mbps=8)
    began = time.monotonic()
    assert run(rental, "wc -c", stdin=bytes(600_000)).stdout.strip() == b"600000"
    assert time.monotonic() - began >= 0.6  # a floor that no load on the computer can break


def test_ending_kills_every_process_of_that_machine_only(sandbox, market, boot, run):
    ended, other = boot(), boot()
    pids, other_pids = daemons(run, ended), daemons(run, other)
    market.end(ended)
    until(lambda: not any(map(alive, pids)), what="the processes to die")
    assert not sandbox.home(ended).exists()
    assert all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in other_pids)


def test_a_preempted_machine_keeps_its_files_and_can_resume(market, boot, run):
    rental = boot()
    pids = daemons(run, rental)
    market.preempt(rental)
    until(lambda: not any(map(alive, pids)), what="the processes to die")
    assert run(rental, "true").returncode == 255
    market.resume(rental)
    until(lambda: rental.state == "running", what="the boot")
    assert run(rental, "cat file").stdout == b"kept\n"


def test_a_restart_kills_processes_and_runs_onstart_again(sandbox, market, boot, run):
    rental = boot(onstart="echo up >> boots")
    pids = daemons(run, rental)
    market.restart(rental)
    until(lambda: not any(map(alive, pids)), what="the processes to die")
    until(lambda: (sandbox.home(rental) / "boots").read_text() == "up\nup\n", what="onstart")


def test_an_unreachable_machine_works_on(market, boot, run):
    rental = boot()
    pids = daemons(run, rental)
    market.cut_off(rental)
    assert run(rental, "true").returncode == 255
    market.reconnect(rental)
    assert run(rental, "true").returncode == 0
    assert all(map(alive, pids))


@pytest.mark.parametrize("new_rental", [False, True])
def test_an_address_can_come_to_show_another_host_key(market, boot, run, new_rental):
    rental = boot()
    assert run(rental, "true").returncode == 0
    if new_rental:
        market.end(rental)
        assert boot().ssh_port == rental.ssh_port
    else:
        market.change_host_key(rental)
    assert b"IDENTIFICATION HAS CHANGED" in run(rental, "true").stderr


def test_closing_the_sandbox_leaves_no_process_and_no_file(tmp_path, run):
    with Sandbox(tmp_path / "own", ["vast"]) as sandbox:
        market = sandbox.market()
        rental = market.rent(market.account, market.add("0.30"), ssh_keys=[PUBLIC_KEY])
        market.tick()
        pids = daemons(run, rental)
        argv = [*ssh_argv(tmp_path, rental.ssh_port), "echo $$; exec sleep 100"]
        client = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        pids.append(int(client.stdout.readline()))
    client.communicate(timeout=60)
    until(lambda: not any(map(alive, pids)), what="the processes to die")
    assert not sandbox.home(rental).exists()
