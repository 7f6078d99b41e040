import os

import pytest

from tests.pools.support import login, program
from tests.queue.support import running_lab, start_workers, write_pools
from tests.support.stack import Stack

# The real sbatch, whose answer is lost once if the file `lose-answer` is there.
LOSSY_SBATCH = """
rm {folder}/lose-answer 2>/dev/null || exec {sbatch} "$@"
{sbatch} "$@" >/dev/null
echo "sbatch: error: Socket timed out on send/recv operation" >&2
exit 1
"""


@pytest.fixture(scope="package")
def lab():
    with running_lab() as running:
        yield running


@pytest.fixture(scope="package")
def served(lab, tmp_path_factory):
    """Running workers with the pools `local`, `ssh`, `slurm` and, by a login node, `sge`."""
    folder = tmp_path_factory.mktemp("served")
    sbatch = LOSSY_SBATCH.format(folder=folder, sbatch=lab.slurm.bin / "sbatch")
    program(folder / "front/sbatch", sbatch)
    env = {"PATH": os.pathsep.join([str(folder / "front"), lab.path()])}
    with Stack(folder, env, local_gpus="0 1 0 1", unreachable_timeout=3) as stack:
        runs = {"folder": str(folder / "it's `a` (folder) %j")}
        remote = runs | login(lab.servers)
        write_pools(
            stack,
            ssh={"type": "ssh", "hosts": "127.0.0.1", "slots": "0 1 0 1", **remote},
            slurm={"type": "slurm", **runs},
            sge={"type": "sge", "host": "127.0.0.1", **remote},
        )
        start_workers(stack)
        yield stack


@pytest.fixture
def stack(served, tmp_path):
    """The shared workers, with a working folder of the test's own."""
    served.work = tmp_path / "my $(work)"
    served.work.mkdir()
    yield served
    for job in served.client.status(statuses=["pending", "running"])["jobs"]:
        served.client.cancel(job["id"])
        served.ended(job["id"])
