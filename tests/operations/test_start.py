"""`gpusched start`, on the embedded database and broker."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil

from tests.operations.flower import check_flower
from tests.operations.support import get, worker_pids
from tests.support.servers import free_port, is_listening
from tests.support.waiting import until


def test_runs_everything_restarts_what_dies_and_leaves_nothing(markets, vast, make_stack):
    stack = make_stack(markets.env("vast"), log_json="true", scan_interval=2)
    flower_port, web_port = free_port(), free_port()
    ports = f"--flower-port={flower_port}", f"--web-port={web_port}"
    start = stack.spawn("gpusched", "start", *ports, stdout=subprocess.DEVNULL)

    assert get(stack, web_port, "/healthz").ok
    check_flower(stack, flower_port, [vast.account.key])
    sockets = [s for each in stack.running() for s in each.net_connections("tcp")]
    listening = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {("127.0.0.1", flower_port), ("127.0.0.1", web_port)}

    (first,) = worker_pids(stack)
    os.kill(first, signal.SIGKILL)
    job_id = stack.add("sleep 600", max_price=0.35)
    (order,) = stack.event(job_id, "started")["orders"]

    start.send_signal(signal.SIGINT)
    assert start.wait(60) == 0
    until(lambda: not stack.running(), 10, lambda: [each.cmdline() for each in stack.running()])
    assert len(markets.ledger.live()) == 1

    lines = [json.loads(line) for line in start.log.read_text().splitlines()]
    assert any("restarting" in line["message"] for line in lines)
    (started,) = [e for e in lines if e.get("job_id") == job_id and "started" in e["message"]]
    assert (started["order_id"], started["level"]) == (order["id"], "info")


def test_a_port_in_use_is_named_and_jobs_still_run(make_stack):
    stack = make_stack(local_gpus="0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ports = f"--flower-port={port}", f"--web-port={port}"
        start = stack.spawn("nohup", "gpusched", "start", *ports)
        alone = stack.cli("web", f"--port={port}", code=2)
        assert stack.ended(stack.add())["status"] == "completed"

    assert alone.stderr == f"gpusched: port {port} is in use; choose another with --port\n"
    for name in ("flower", "web"):
        mend = f"{name} is not started: port {port} is in use; choose another with --{name}-port"
        assert start.log.read_text().count(mend) == 1
    assert not is_listening(port)

    start.send_signal(signal.SIGHUP)  # which nohup has it ignore
    assert stack.ended(stack.add())["status"] == "completed"
    start.terminate()
    assert start.wait(60) == 0
    assert not stack.running()


def test_a_second_signal_ends_a_process_that_will_not_stop(make_stack):
    stack = make_stack()
    stubborn = ["sh", "-c", "trap 'echo asked' TERM; echo up; while :; do sleep 0.05; done"]
    script = f"from gpusched.supervisor import supervise; supervise([{stubborn!r}])"
    supervisor = stack.spawn(sys.executable, "-c", script)

    for word in ("up", "asked"):
        until(lambda word=word: word in supervisor.log.read_text(), what=stack.logs)
        supervisor.terminate()

    assert supervisor.wait(60) == 0
    until(lambda: not stack.running())


def test_kill_9_of_the_supervisor_stops_its_processes(make_stack):
    stack = make_stack()
    sleepers = [["sleep", "600"]] * 2
    script = f"from gpusched.supervisor import supervise; supervise({sleepers!r})"
    supervisor = stack.spawn(sys.executable, "-c", script)
    until(lambda: sum(each.name() == "sleep" for each in stack.running()) == 2)

    os.killpg(supervisor.pid, signal.SIGKILL)

    until(lambda: not stack.running(), 10, stack.running)
