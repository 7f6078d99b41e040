"""Run many machines at once over real SSH, from the create call to the teardown."""

import time

import psutil

from benchmarks.scale.rig import Figure, cpu_s, exactly, installation, megabytes, timed

SIZES = {"machines": 100}
HOLD_S = 20


def run(machines):
    with installation(max_concurrent_jobs=machines) as rig:
        rig.market.add("0.30", stock=machines)
        starts, gate = rig.stack.folder / "starts", rig.stack.folder / "gate"
        worker = psutil.Process(rig.start()[0].pid)
        command = f"echo >> {starts}; until [ -e {gate} ]; do sleep 5; done; echo done > result"
        group = rig.sweep(command, machines, outputs=["result"])["id"]

        looked_at = "SELECT count(*) FROM allocations WHERE state = 'running' AND elapsed_s > 0"
        yield Figure("all running after", f"{timed(rig.wait, looked_at, machines):.0f} s")
        psutil.cpu_percent()
        cpu_before, steps_before = cpu_s(worker), rig.steps()
        time.sleep(HOLD_S)
        look_ms = 1000 * (cpu_s(worker) - cpu_before) / (rig.steps() - steps_before)
        yield Figure("CPU per look, in the worker and the ssh it runs", f"{look_ms:.0f} ms")
        yield Figure("both cores busy while they run", f"{psutil.cpu_percent():.0f}%")
        yield exactly("machines at once", len(rig.sandbox.ledger.live()), machines)
        yield Figure("worker", f"{megabytes(worker):.0f} MB")
        clients = _ssh_clients({rental.ssh_port for rental in rig.sandbox.ledger.live()})
        shares = sum(client.memory_full_info().pss for client in clients) / 1e6
        yield Figure("ssh clients", f"{len(clients)}, {shares:.0f} MB (PSS) in all")

        gate.touch()
        ended = "SELECT count(*) FROM jobs WHERE finished_at > 0"
        yield Figure("all ended after a further", f"{timed(rig.wait, ended, machines):.0f} s")
        yield exactly("completed", rig.client.status(group)["counts"]["completed"], machines)
        yield exactly("commands started", len(starts.read_text()), machines)
        yield exactly("outputs", len(rig.client.fetch(group, rig.stack.work)["files"]), machines)
        yield exactly("machines left", len(rig.sandbox.ledger.live()), 0)


def _ssh_clients(ports):
    links = psutil.net_connections("tcp")
    return [psutil.Process(c.pid) for c in links if c.pid and c.raddr and c.raddr.port in ports]
