"""Real torchrun training on two nodes, of which one is killed in mid-run.

    python -m benchmarks.nodes PYTHON

PYTHON is that of an environment with PyTorch. It needs what the tests need for SSH and Slurm.
Exits with 1 unless the final weights equal those of an uninterrupted run.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.nodes.support import endings, kill_node, two_node_pools

EXAMPLE = Path(__file__).parents[1] / "examples/nodes"
DIGEST = """import hashlib, sys, torch
weights = sorted(torch.load(sys.argv[1]).items())
print(hashlib.sha256(repr([(k, v.tolist()) for k, v in weights]).encode()).hexdigest()[:16])"""


def train(stack, python, pool, flags, victim=None):
    """Returns the job, and a digest of its weights."""
    job_id = stack.client.add(
        stack.work / "job.toml",
        command=f"torchrun train.py {flags} --pause {0 if victim is None else 0.1}",
        providers=pool,
        checkpoint_every=2,
        env={"PATH": f"{python.parent}:/usr/bin:/bin", "OMP_NUM_THREADS": "1"},
    )["id"]
    if victim is not None:
        kill_node(stack.event(job_id, "checkpoint", 2, 300)["orders"][victim])
    job = stack.ended(job_id, 600)
    assert job["status"] == "completed", f"{job['reason']}\n{stack.log(job_id)}"
    stack.client.fetch(job_id, stack.work / job_id)
    file = stack.work / job_id / "out/weights.pt"
    return job, subprocess.check_output([python, "-c", DIGEST, file], text=True).strip()


def main(python):
    are_equal = True
    with (
        tempfile.TemporaryDirectory() as folder,
        two_node_pools(Path(folder), checkpoint_quiet=0.5) as stack,
    ):
        shutil.copytree(EXAMPLE, stack.work, dirs_exist_ok=True)
        for kind, flags, victim in (("sharded", "", 1), ("plain", "--plain", 0)):
            _, expected = train(stack, python, "ssh", flags)
            for pool in ("ssh", "slurm"):
                job, digest = train(stack, python, pool, flags, victim)
                step = int(re.findall(r"begins after step (\d+)", stack.log(job["id"]))[-1])
                are_equal &= digest == expected and step > 0
                print(
                    f"{pool}, {kind}: node {victim} killed, resumed after step {step},"
                    f" weights {'equal' if digest == expected else 'DIFFER'}; {endings(job)}"
                )
    return 0 if are_equal else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
