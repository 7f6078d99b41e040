"""Pools with two nodes, and ways to break one."""

import shutil
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.pools.support import login
from tests.queue.support import start_workers
from tests.support import clusters
from tests.support.sshd import ssh_servers
from tests.support.stack import Stack, isolated_environment


@contextmanager
def two_node_pools(folder, **settings):
    """Running workers with the pools `ssh`, whose hosts share no folder, and `slurm`."""
    with ExitStack() as stack:
        slurm = stack.enter_context(clusters.slurm())
        hosts = [stack.enter_context(ssh_servers()) for _ in range(2)]
        env = {"PATH": f"{slurm.bin}:{isolated_environment()['PATH']}"}
        ours = stack.enter_context(Stack(folder, env, local_gpus="0", cooldown=1, **settings))
        ours.slurm, ours.hosts = slurm, hosts
        config = f"""
            [pools.slurm]
            type = "slurm"
            partition = "pair"
            folder = "{folder / "shared"}"
            [pools.ssh]
            type = "ssh"
        """
        for host in hosts:
            keys = {"host": "127.0.0.1", **login(host, jump=False)}
            config += "[[pools.ssh.hosts]]\n"
            config += "".join(f"{k} = {v!r}\n" for k, v in keys.items() if v is not None)
        (ours.home / "config.toml").write_text(config)
        start_workers(ours)
        yield ours


def kill_node(order):
    """All its processes at once, the runner's too, as when its machine loses power."""
    doomed = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            folder = process.environ().get("GPUSCHED_ORDER_DIR") or process.cwd()
            if folder.endswith(f"-{order['id']}"):
                doomed.append(process)
    assert doomed
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with suppress(psutil.Error):
                act(process)


def add_training(stack, **fields):
    shutil.copy(Path(__file__).with_name("train.py"), stack.work)
    usual = {"inputs": "train.py", "outputs": "out", "checkpoint": "saves", "metrics": "loss"}
    command = f"{sys.executable} -I -u train.py"
    return stack.add(command, nodes=2, checkpoint_every=0.5, **usual | fields)


def uninterrupted_weights():
    weights = [1, 2]
    for step in range(1, 7):
        weights = [(own * 31 + other + step) % 1_000_003 for own, other in (weights, weights[::-1])]
    return {f"out/weights-{rank}": str(weight) for rank, weight in enumerate(weights)}


def has_saved(name):
    return lambda job: (job["last_save"] or {}).get("name") == name


def fetched(stack, job_id, **options):
    folder = stack.work / f"fetched-{job_id}"
    stack.client.fetch(job_id, folder, **options)
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def endings(job):
    return [(order["node"], order["end_reason"]) for order in job["orders"]]
