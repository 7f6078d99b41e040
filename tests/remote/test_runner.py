import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpusched.remote.errors import DiskFull, InvalidResponse, RemoteError
from gpusched.remote.host import batch_script
from gpusched.remote.run import sh_source
from gpusched.remote.run_status import MAX_LOG_BYTES
from gpusched.spec import PathRule
from tests.support.needs import need
from tests.support.waiting import until

# Children that leave the process group, shed the environment, and ignore SIGTERM.
UNRULY = "setsid sleep 300 & env -i sleep 300 & (trap '' TERM; echo ready; exec sleep 300) &"


def gone(order):
    until(lambda: not order.processes(), 10, order.processes)
    return True


def test_command_runs_once_with_its_setup_and_environment(order):
    value = 'a\'b\n$(c) \\ "é" '
    assert order.host.poll(0).phase == "new"
    command = 'echo x >>count; cat made; printf %s "$VALUE" >&2; exit 3'
    order.start(command, setup="echo set up >made", env={"VALUE": value, "a.b": "", "UID": "1"})
    look = order.finish()
    assert (look.phase, look.exit_code, look.cause) == ("exited", 3, None)
    assert look.log == f"set up\n{value}".encode()
    assert order.host.poll(4).log == look.log[4:]

    assert order.stage("echo again >>count") == 0
    order.host.start()
    assert (order.work / "count").read_text() == "x\n"
    order.host.end(clean=True)
    assert not order.work.exists()
    assert gone(order)


def test_racing_starts_run_the_command_once(order):
    order.stage("echo x >>count")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: order.host.start(), range(4)))
    order.finish()
    assert gone(order)
    assert (order.work / "count").read_text() == "x\n"


def test_staging_again_replaces_and_starting_needs_it(order):
    with pytest.raises(RemoteError, match="nothing is staged"):
        order.host.start()
    order.stage("echo first")
    assert order.start("echo second").finish().log == b"second\n"


@pytest.mark.parametrize("where", ["local", "ssh"])
@pytest.mark.parametrize("bar", [lambda host: host.stop(), lambda host: host.end(clean=True)])
def test_stop_or_end_bars_a_late_start(orders, tmp_path, where, bar):
    order = orders(where)
    order.stage(f"touch {tmp_path}/ran")
    bar(order.host)
    look = order.start(f"touch {tmp_path}/ran").finish()
    assert (look.phase, look.exit_code, look.cause) == ("exited", None, "stopped")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("access", "run"),
    [({}, {"setup": "exit 4"}), ({"prelude": "exit 4"}, {}), ({}, {"workdir": "/no/such/folder"})],
)
def test_failure_before_the_command_is_the_setups(orders, access, run):
    look = orders(**access).start("echo ran", **run).finish()
    assert look.cause == "setup"
    assert look.exit_code
    assert b"ran\n" not in look.log


def test_stop_lets_children_save_before_it_reports(order):
    child = "trap 'sleep 0.3; echo saved; exit' TERM; echo ready; while :; do sleep 9 & wait; done"
    order.start(f'sh -c "{child}"; echo next step').wait_for(b"ready").host.stop()
    look = order.finish()
    assert (look.cause, look.killed, look.log) == ("stopped", False, b"ready\nsaved\n")
    assert gone(order)


def test_stop_kills_what_ignores_it(order):
    order.start(f"{UNRULY} wait", stop_grace_s=0).wait_for(b"ready").host.stop()
    look = order.finish()
    assert (look.cause, look.killed) == ("stopped", True)
    assert gone(order)


def test_leftovers_end_with_the_command(order):
    look = order.start(f"{UNRULY} true", stop_grace_s=0).finish()
    assert (look.exit_code, look.cause, look.killed) == (0, None, False)
    assert gone(order)


def test_a_lone_daemon_is_found_by_its_mark(order):
    command = "setsid sh -c 'touch up; sleep 300; :' & until [ -e up ]; do sleep 0.01; done"
    assert order.start(command).finish().exit_code == 0
    assert gone(order)


def test_an_escaped_process_cannot_hold_back_the_exit(orders):
    escape = "env -i setsid sh -c ': >up; exec sleep 300' & until [ -e up ]; do sleep 0.01; done"
    look = orders().start(f"{escape}; echo bye").finish()
    assert (look.exit_code, look.log) == (0, b"bye\n")


def test_end_does_not_wait_for_the_grace_and_spares_other_orders(order, orders):
    neighbour = orders().start("sleep 300")
    order.start(f"{UNRULY} wait", stop_grace_s=600, env={"KEY": "s3cret"}).wait_for(b"ready")
    order.host.end(clean=False)
    assert not [each for each in order.processes() if each.cmdline() == ["sleep", "300"]]
    assert order.host.poll(0).log.startswith(b"ready")
    assert neighbour.host.poll(0).phase == "running"


def test_end_right_after_start_leaves_nothing(orders):
    for _ in range(10):
        order = orders().start("sleep 300")
        order.host.end(clean=True)
        assert gone(order)


def test_without_setsid_the_tree_still_ends(orders, tools, monkeypatch):
    for folder in ("/usr/bin", "/bin"):
        for name in ("sh", "bash", "sleep", "mv", "grep", "awk", "cat", "mkfifo"):
            if os.path.exists(f"{folder}/{name}") and not (tools / name).exists():
                (tools / name).symlink_to(f"{folder}/{name}")
    monkeypatch.setenv("PATH", str(tools))
    order = orders().start("sleep 300 & echo ready; wait").wait_for(b"ready")
    order.host.stop()
    assert order.finish().cause == "stopped"
    assert gone(order)


def test_without_proc_ps_finds_the_tree(orders, monkeypatch):
    need("ps", package="procps")
    for module in ("run", "host"):
        monkeypatch.setattr(
            f"gpusched.remote.{module}.sh_source",
            lambda name: sh_source(name).replace("/proc/", "/no-proc/"),
        )
    order = orders("ssh").start(f"{UNRULY} wait").wait_for(b"ready")
    assert order.host.poll(0).phase == "running"
    order.host.end(clean=False)
    assert order.finish().killed
    assert gone(order)


def test_runner_enforces_a_limit_that_can_be_moved(orders):
    unmoved = orders().start("sleep 300", limit_s=1)
    moved = [orders("ssh"), orders("local")]
    for order in moved:
        order.start("sleep 300", limit_s=2).host.poll(0, limit_s=600)
    until(lambda: all(order.host.poll(0).elapsed_s >= 2 for order in moved))
    assert [order.host.poll(0).phase for order in moved] == ["running", "running"]
    for order in moved:
        order.host.poll(0, limit_s=1)
    assert {order.finish().cause for order in (unmoved, *moved)} == {"time"}


def test_restart_loses_the_run_and_never_repeats_it(order):
    order.start("echo x >>count; echo ready; sleep 300").wait_for(b"ready")
    for processes in (order.processes(), order.processes()):
        for step in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                if process.is_running():
                    step(process)
    assert order.finish().phase == "lost"
    order.host.start()
    subprocess.run(["sh", "run/runner.sh"], cwd=order.folder, capture_output=True, timeout=20)
    assert (order.work / "count").read_text() == "x\n"


def test_a_reused_process_id_is_not_the_runner(orders):
    order = orders()
    order.stage()
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as stranger:
        order.host.start()
        order.finish()
        assert gone(order)
        _, born, boot = (order.folder / "claim").read_text().split()
        (order.folder / "exit").unlink()
        (order.folder / "claim").write_text(f"{stranger.pid} {int(born) + 999} {boot}\n")
        (order.folder / "run/group").write_text(f"{stranger.pid} {int(born) + 999}\n")
        assert order.finish().phase == "lost"
        order.host.stop()
        order.host.end(clean=True)
        survived = stranger.poll() is None
        stranger.kill()
    assert survived


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_command_does_not_outlive_its_runner(orders, how):
    order = orders().start("echo ready; sleep 300").wait_for(b"ready")
    order.runner.send_signal(how)
    assert order.finish().phase == "lost"
    assert gone(order)


def test_dead_man_switch_waits_then_retries_until_it_works(orders, tmp_path):
    order, tries = orders("ssh"), tmp_path / "tries"
    order.stage(self_destruct=f"echo >>{tries}; [ $(wc -l <{tries}) = 2 ]", self_destruct_after_s=0)
    order.host.postpone_self_destruct(600)
    order.host.start()
    order.finish()
    order.host.end(clean=True)
    assert (order.folder / "armed").exists()
    assert order.runner.is_running()
    assert not tries.exists()
    order.host.postpone_self_destruct(0)
    assert gone(order)
    assert tries.read_text() == "\n\n"


def test_local_command_sees_none_of_the_workers_keys(orders, monkeypatch, tmp_path):
    monkeypatch.setenv("VAST_API_KEY", "account-key")
    monkeypatch.setenv("GPUSCHED_SECRET_OTHER", "account-key")
    order = orders(env={"CUDA_VISIBLE_DEVICES": "1"})
    env = {"TOKEN": "job-secret", "CUDA_VISIBLE_DEVICES": "0,1"}
    order.stage("env >seen; echo ready; sleep 300", workdir=str(tmp_path), env=env)
    assert (order.folder / "run/env").stat().st_mode & 0o777 == 0o600
    order.host.start()
    order.wait_for(b"ready")
    seen = (tmp_path / "seen").read_text()
    assert "account-key" not in seen
    assert {"TOKEN=job-secret", "CUDA_VISIBLE_DEVICES=1"} <= set(seen.splitlines())
    assert not any("job-secret" in " ".join(each.cmdline()) for each in order.processes())
    files = (path for path in order.folder.rglob("*") if path.is_file())
    assert not any(b"job-secret" in path.read_bytes() for path in files)


def test_local_exit_is_an_event_and_the_log_file_is_kept(orders, tmp_path):
    log_file = tmp_path / "logs/a b.log"
    for attempt in (b"1\n", b"2\n"):
        order, exited = orders(), threading.Event()
        order.stage(f"echo {attempt.decode()}", log_file=str(log_file))
        order.host.start(exited.set)
        assert exited.wait(30)
        look = order.host.poll(0)
        assert (look.phase, look.log) == ("exited", attempt)
        order.host.end(clean=True)
    assert log_file.read_bytes() == b"1\n2\n"


def test_long_log_comes_in_parts(order):
    first = order.start(f"head -c {MAX_LOG_BYTES} /dev/zero; echo end").finish()
    assert (len(first.log), first.more_log) == (MAX_LOG_BYTES, True)
    rest = order.host.poll(MAX_LOG_BYTES)
    assert (rest.log, rest.more_log) == (b"end\n", False)


def test_reopening_standard_error_loses_no_log(order):
    look = order.start("echo one; echo two >/dev/stderr; echo three").finish()
    assert look.log == b"one\ntwo\nthree\n"


def test_a_forged_exit_record_is_refused(orders):
    order = orders("ssh").start()
    order.finish()
    (order.folder / "exit").write_text("\x1b[2J 0 0 0\n")
    with pytest.raises(InvalidResponse):
        order.host.poll(0)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_full_disk_is_reported_with_log_and_outputs(small_disk, orders, where, tmp_path):
    order = orders(where, root=str(small_disk))
    command = "echo before; echo kept >out; cat /dev/zero >fill"
    look = order.start(command, outputs=[PathRule("out")]).finish()
    assert (look.phase, look.exit_code, look.cause) == ("exited", 1, "disk full")
    assert look.log.startswith(b"before\n")
    order.artifacts.download(order.outputs().pointer, tmp_path / "back")
    assert (tmp_path / "back/out").read_text() == "kept\n"
    with pytest.raises(DiskFull):
        orders(where, root=str(small_disk)).stage()
    order.host.end(clean=True)
    assert orders(where, root=str(small_disk)).start().finish().cause is None


def test_a_disk_that_was_full_ends_neither_the_command_nor_its_log(small_disk, orders, tmp_path):
    fill = "cat /dev/zero >fill; head -c 200000 /dev/zero; rm fill"
    command = f"{fill}; until [ -e {tmp_path}/seen ]; do echo again; sleep 0.1; done"
    order = orders(root=str(small_disk)).start(command).wait_for(b"again")
    (tmp_path / "seen").touch()
    assert order.finish().exit_code == 0


def test_python_is_unbuffered_unless_the_job_says_otherwise(orders):
    command = f"{sys.executable} -c 'import os; print(1); os._exit(0)'"
    assert orders().start(command).finish().log == b"1\n"
    assert orders().start(command, env={"PYTHONUNBUFFERED": ""}).finish().log == b""


def test_scheduled_run_waits_for_go_and_obeys_files(orders):
    early, late = orders(scheduled=True), orders(scheduled=True)

    def batch_job(order):
        return subprocess.Popen(["sh", "-c", batch_script(order.host.access.root, order.label)])

    with batch_job(early) as job:
        until(early.folder.exists)
        early.start("echo ready; sleep 300").wait_for(b"ready").host.stop()
        assert early.finish().cause == "stopped"
        assert job.wait(20) == 0
    assert late.start("echo ran").host.poll(0).phase == "waiting"
    batch_job(late).wait(20)
    assert late.finish().log == b"ran\n"


def test_batch_job_gives_up_when_no_worker_comes(tmp_path):
    script = batch_script(str(tmp_path), "order", wait_s=0)
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=20)
    assert (done.returncode, "no worker came" in done.stderr) == (1, True)


def test_old_ended_orders_are_tidied_away(orders, monkeypatch):
    old, kept, recent = orders(), orders(), orders()
    for order in (old, kept, recent):
        order.start().finish()
        order.host.end(clean=order is not kept)
    for order in (old, kept):
        os.utime(order.folder / "ended", (0, time.time() - 9 * 86400))
    monkeypatch.setattr("gpusched.remote.host._TIDY_EVERY", 1)
    orders().host.end(clean=True)
    assert [order.folder.exists() for order in (old, kept, recent)] == [False, True, True]
