"""A lab with an SSH host behind a jump host, Slurm and Grid Engine; and ways to watch its jobs."""

import json
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from shlex import quote

from tests.support import clusters
from tests.support.sshd import SshServers, ssh_servers
from tests.support.stack import isolated_environment

# Makes a file `pwned` if any shell takes it for code.
AWKWARD = "a b'c\"d $(touch pwned) `touch pwned`;*\n#$ -l x\\%j"


@dataclass
class Lab:
    servers: SshServers
    slurm: clusters.Cluster
    sge: clusters.Cluster

    def path(self):
        folders = (self.slurm.bin, self.sge.bin, isolated_environment()["PATH"])
        return os.pathsep.join(map(str, folders))


@contextmanager
def running_lab():
    with ExitStack() as stack:
        slurm, sge = (stack.enter_context(c()) for c in (clusters.slurm, clusters.grid_engine))
        path = f"{sge.bin}{os.pathsep}{isolated_environment()['PATH']}"
        yield Lab(stack.enter_context(ssh_servers(env={"PATH": path})), slurm, sge)


def write_pools(stack, **pools):
    lines = [
        f"pools.{name}.{key} = {json.dumps(value)}\n"
        for name, pool in pools.items()
        for key, value in pool.items()
        if value is not None
    ]
    (stack.home / "config.toml").write_text("".join(lines))


def start_workers(stack):
    """Returns once they serve, so that no caller starts embedded ones beside them."""
    stack.start()
    stack.ended(stack.add(providers="local", gpu_count=0))


def wait_for(path):
    """A shell command that ends once the file is there."""
    return f"until [ -e {quote(str(path))} ]; do sleep 0.05; done"


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def most_at_once(marks):
    """From lines that begin with + at a job's start and with - at its end."""
    return max(accumulate(1 if mark[0] == "+" else -1 for mark in marks))


def stand_in_driver(folder, busy):
    """An environment whose pynvml has GPUs 0 to 2; the file `busy` names those that others use."""
    folder.mkdir()
    (folder / "pynvml.py").write_text(f"""
from types import SimpleNamespace as Facts
class NVMLError(Exception): pass
class NVMLError_NotSupported(NVMLError): pass
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 3
nvmlDeviceGetHandleByIndex = str
nvmlDeviceGetName = lambda index: "NVIDIA L4"
nvmlDeviceGetUUID = lambda index: "GPU-" + index
nvmlDeviceGetMemoryInfo = lambda index: Facts(total=24 << 30, used=0)
def nvmlDeviceGetComputeRunningProcesses(index):
    with open({str(busy)!r}) as busy:
        return [Facts(pid={os.getpid()})] * (index in busy.read())
""")
    return {"PYTHONPATH": str(folder)}
