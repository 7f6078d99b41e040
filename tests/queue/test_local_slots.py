"""`gpusched queue`, as it is typed."""

import os
import pty
import re
import signal
from contextlib import suppress

import psutil
import pytest

from gpusched import Client, InputError
from tests.pools.support import Sleeper
from tests.queue.support import AWKWARD, lines, most_at_once, stand_in_driver, wait_for
from tests.support.waiting import until


def batch_id(process):
    return until(lambda: re.search(r"batch (\w+):", process.log.read_text()))[1]


def kill_workers(stack):
    found = False
    for process in stack.running():
        with suppress(psutil.Error):
            if "-m" in process.cmdline():
                process.kill()
                found = True
    return found


def test_a_batch_needs_no_set_up_and_leaves_no_process(make_stack):
    keys = {"VAST_API_KEY": "k3y", "GPUSCHED_SECRET_TOKEN": "k3y"}
    stack = make_stack({**keys, "MINE": AWKWARD, "CUDA_VISIBLE_DEVICES": "7"}, poll_interval=600)
    say = 'echo "gpu $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER in $PWD"'
    commands = [
        f"{say}; {wait_for('last')}",  # holds its slot, so the other must be refilled three times
        f'{say}; env >env; printf %s "$MINE" >mine',
        f"{say}; echo broken >&2; exit 3",
        f"{say}; kill -9 $$",
        f"{say}; touch last",
    ]

    done = stack.cli("queue", *commands, "--available_gpus", "0", "1,2", code=1)

    logs = sorted((stack.work / "log").iterdir())
    for log, command, slot in zip(logs, commands, ["0", *["1,2"] * 4], strict=True):
        assert lines(log)[0] == f"$ {command}"
        assert lines(log)[2] == f"gpu {slot} PCI_BUS_ID in {stack.work}"
    assert lines(logs[2])[3:] == ["broken"]
    assert (stack.work / "mine").read_text() == AWKWARD
    stored = [*stack.home.glob("environments/*"), *stack.home.glob("gpusched.db*")]
    assert not any(b"k3y" in file.read_bytes() for file in (stack.work / "env", *stored))
    assert "GPUSCHED_HOME" not in (stack.work / "env").read_text()
    assert done.stdout.splitlines() == [
        "3 completed, 2 failed",
        f"failed: {commands[2]} (the command exited with code 3); log: {logs[2]}",
        f"failed: {commands[3]} (the command exited with code 137); log: {logs[3]}",
    ]
    assert "[##########] 5/5" in done.stderr
    assert not stack.running()


def test_commands_come_from_standard_input_and_a_terminal_gets_a_bar(stack):
    (stack.work / "commands").write_bytes(b"\xef\xbb\xbfecho one\r\n\r\n# not this\r\necho one\r\n")
    ours, theirs = pty.openpty()
    with (stack.work / "commands").open() as commands:
        argv = ("gpusched", "queue", "--available_gpus=0", "1", "--save_dir", "my logs")
        process = stack.spawn(*argv, stdin=commands, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece

    assert (process.wait(), process.log.read_text()) == (0, "2 completed\n")
    assert b"100%" in shown
    assert [lines(log)[2:] for log in (stack.work / "my logs").iterdir()] == [["one"]] * 2


def test_ctrl_c_detaches_and_cancel_from_another_shell_ends_the_whole_tree(make_stack):
    stack, sleeper = make_stack(), Sleeper()
    tree = "trap '' TERM; (setsid SLEEP &); SLEEP & SLEEP".replace("SLEEP", sleeper.command)
    process = stack.spawn("gpusched", "queue", tree, "touch second", "--available_gpus", "0")
    batch = batch_id(process)
    until(lambda: len(sleeper.processes()) == 3, what=stack.logs)
    first, second = stack.json("status")["jobs"]
    assert (first["status"], second["reason"]) == ("running", "every slot is busy")

    os.killpg(process.pid, signal.SIGINT)

    assert process.wait() == 130
    assert f"still running: {first['id']} trap" in process.log.read_text()
    assert f"gpusched cancel {batch}" in process.log.read_text()
    assert len(sleeper.processes()) == 3

    stack.cli("cancel", batch)

    assert stack.ended(batch)["counts"]["cancelled"] == 2
    assert not sleeper.processes()
    assert not (stack.work / "second").exists()
    until(lambda: not stack.running(), what=stack.running)


def test_resume_after_kill_9_finishes_the_batch_and_reruns_nothing(make_stack):
    stack = make_stack()
    ran, gate = stack.work / "ran", stack.work / "gate"
    commands = [
        "echo done before >>ran",
        f"echo ends unseen >>ran; {wait_for(gate)}; touch ended; exit 4",
        f"echo outlives >>ran; {wait_for('last')}",
        "echo waiting >>ran; touch last",
    ]
    call = ("queue", *commands, "--available_gpus", "0", "1")
    process = stack.spawn("gpusched", *call)
    until(lambda: len(lines(ran)) == 3, what=stack.logs)

    process.kill()
    until(lambda: not kill_workers(stack))
    gate.touch()
    until((stack.work / "ended").exists)
    assert len(lines(ran)) == 3

    ended = stack.json(*call, "--resume", code=1)

    assert ended["id"] == batch_id(process)
    assert [job["exit_code"] for job in ended["jobs"]] == [0, 4, 0, 0]
    assert sorted(lines(ran)) == ["done before", "ends unseen", "outlives", "waiting"]
    assert not stack.running()


def test_two_batches_never_share_a_slot(make_stack):
    stack = make_stack()
    mark = 'for gpu in $(echo $CUDA_VISIBLE_DEVICES | tr , " "); do echo {} >>gpu$gpu; done'
    commands = [f"{mark.format('+')}; {wait_for('gate')}; sleep 0.1; {mark.format('-')}"] * 3
    processes = [
        stack.spawn("gpusched", "queue", *commands, "--available_gpus", *slots)
        for slots in (["0", "1"], ["1,0"])
    ]
    until(lambda: any("waiting: every slot is busy" in p.log.read_text() for p in processes))
    (stack.work / "gate").touch()

    assert [process.wait() for process in processes] == [0, 0], stack.logs()
    marks = [lines(stack.work / f"gpu{gpu}") for gpu in "01"]
    assert list(map(most_at_once, marks)) == [1, 1]
    assert sum(map(len, marks)) == 2 * (3 + 3 * 2)
    until(lambda: not stack.running(), what=stack.running)


def test_detected_gpus_that_others_use_are_left_alone(make_stack, tmp_path):
    busy = tmp_path / "busy"
    busy.write_text("0")
    stack = make_stack(stand_in_driver(tmp_path / "driver", busy))
    use = "echo $CUDA_VISIBLE_DEVICES >>used"
    both_began = "until [ $(wc -l <used) -ge 2 ]; do sleep 0.05; done"
    taken_meanwhile = f"{use}; {both_began}; echo 0 1 >{busy}"

    stack.cli("queue", taken_meanwhile, taken_meanwhile, use, use)

    used = lines(stack.work / "used")
    assert (sorted(used[:2]), used[2:]) == (["1", "2"], ["2", "2"])


@pytest.mark.parametrize(
    ("commands", "options", "words"),
    [
        ([], {}, "commands: give from 1"),
        (["true"] * 100_001, {}, "commands: give from 1 to 100,000"),
        (["true", " "], {}, "command: is empty"),
        (["true"], {"available_gpus": ["cuda:0"]}, "available_gpus: 'cuda:0' is not a GPU slot"),
        (["true"], {"gpu_count": 2}, "available_gpus: no slot has 2 GPUs"),
        (["true"], {"max_price": 1}, "max_price: cannot be used with a batch"),
        (["true"], {"save_dir": os.devnull}, "save_dir: "),
        (["true"], {"resume": True}, "resume: no batch"),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(tmp_path, commands, options, words):
    client = Client(home=tmp_path / "home")
    with pytest.raises(InputError, match=words):
        client.queue(commands, **{"available_gpus": [0, 1], "save_dir": tmp_path, **options})
    assert client.status()["jobs"] == []
