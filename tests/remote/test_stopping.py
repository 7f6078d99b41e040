"""A stop reaches the program, whatever the command has put around it."""

import signal
import sys

import psutil
import pytest

from tests.remote.conftest import program

# Prints once more while it saves, and ends with the code that it was given.
TRAIN = """
import os, signal, sys, time
def save(*_):
    time.sleep(0.2)
    print("saved")
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
signal.signal(signal.SIGTERM, save)
if "LOADER" in os.environ and not os.fork():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(print("loader stopped") or 0))
    time.sleep(300)
print("ready")
time.sleep(300)
"""
# As the real one, it gives its workers sessions of their own, and fails if it is signalled.
TORCHRUN = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], start_new_session=True) and 1)
"""
SPAWN = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'train.py']))"
NO_HANDLER = """python -c 'import time; print("ready"); time.sleep(300)'"""


@pytest.fixture
def stopped(orders, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    for name, text in {"train.py": TRAIN, "torchrun": TORCHRUN, "spawn.py": SPAWN}.items():
        (folder / name).write_text(text)
    (folder / "python").symlink_to(sys.executable)
    program(folder, "wrapper", "python train.py $1 | cat\necho later")

    def stop(command, where="local", **fields):
        order = orders(where, prelude='PATH="$PWD:$PATH"')
        order.start(command, workdir=str(folder), **fields).wait_for(b"ready").host.stop()
        look = order.finish()
        assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
        assert look.cause == "stopped"
        assert b"later" not in look.log
        return look

    return stop


@pytest.mark.parametrize(
    ("command", "where"),
    [
        ("python train.py", "local"),
        ("exec python train.py", "local"),
        ("python train.py | tee log", "local"),
        ("python train.py 2>&1 | while read -r line; do echo $line; done", "local"),
        ("exec > >(tee log); python train.py", "local"),
        ("true && python train.py && echo later", "local"),
        ("(cd . && python train.py; echo later) | cat; echo later", "local"),
        ("sleep 300 & python train.py", "local"),
        ("trap 'kill $!; exit 1' TERM; python train.py & wait; echo later", "local"),
        ("python torchrun train.py | cat && echo later", "local"),
        ("python spawn.py; echo later", "local"),
        ("./wrapper; echo later", "ssh"),
        ("./wrapper; echo later", "busybox"),
    ],
)
def test_a_save_on_sigterm_is_a_clean_exit(stopped, command, where):
    look = stopped(command, where)
    assert (look.exit_code, look.killed, look.log) == (0, False, b"ready\nsaved\n")


def test_a_programs_own_children_outlast_its_save(stopped):
    assert stopped("LOADER=1 python train.py").log == b"ready\nsaved\nloader stopped\n"


def test_a_wrapper_cleans_up_after_the_save(stopped):
    look = stopped("trap 'echo cleaned' EXIT; python train.py; echo later")
    assert (look.exit_code, look.log) == (0, b"ready\nsaved\ncleaned\n")


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("./wrapper 3", 3),
        ("python torchrun train.py 3", 1),
        (f"{NO_HANDLER} | cat; echo later", 143),
        (f"python train.py >/dev/null & {NO_HANDLER} || echo later", 143),
    ],
)
def test_any_other_end_is_not_clean(stopped, command, code):
    assert stopped(command).exit_code == code


def test_a_save_that_outlasts_the_grace_is_killed(stopped):
    look = stopped("sh -c \"trap 'sleep 300' TERM; echo ready; sleep 300\" | cat", stop_grace_s=1)
    assert (look.exit_code, look.killed) == (137, True)


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_a_command_inherits_no_ignored_signal(orders, where):
    order = orders(where)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        order.start("grep SigIgn /proc/self/status")
    finally:
        signal.signal(signal.SIGHUP, before)
    ignored = int(order.finish().log.split()[1], 16)
    assert ignored % (1 << 31) == 0  # the C library keeps the next two for itself
