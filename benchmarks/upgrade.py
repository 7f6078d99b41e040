"""Upgrades an installation from a released commit while its jobs are running.

    python -m benchmarks.upgrade [COMMIT]

The released worker starts one job on each sandbox market and one on this machine. It is still
running when this tree migrates the database. This tree's worker must then store each job's next
checkpoint, finish it on the same machine and end the machine. This is done on SQLite and on
PostgreSQL. It needs the repository's history.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpusched.sandbox import Sandbox
from gpusched.settings import MARKETS
from gpusched.supervisor import module_command
from tests.support.servers import Postgres, Redis
from tests.support.stack import Stack
from tests.support.waiting import until

FIRST_RELEASE = "4fbbd7f"


def check_out(commit, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    env = {"PYTHONPATH": str(folder)}
    where = [sys.executable, "-Pc", "import gpusched; print(gpusched.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(folder))
    return env


def command(gates):
    def wait_for(name):
        return f"until [ -e {gates}/{name} ]; do sleep 0.1; done"

    steps = [f"echo $GPUSCHED_JOB_ID >>{gates}/starts", "echo 1 >saved/state", wait_for("upgraded")]
    return "; ".join([*steps, "echo 2 >saved/state", wait_for("end"), "cp saved/state out"])


def main(commit=FIRST_RELEASE):
    upgrade(commit)
    with Postgres() as postgres, Redis() as redis:
        upgrade(commit, database_url=postgres.new_database(), broker_url=redis.url)


def upgrade(commit, **settings):
    with (
        tempfile.TemporaryDirectory() as name,
        Sandbox((folder := Path(name)) / "markets") as sandbox,
        Stack(folder, sandbox.env(*MARKETS), max_concurrent_jobs=len(MARKETS), **settings) as stack,
    ):
        released = check_out(commit, folder / "released")

        def old(*arguments):
            return stack.json(*arguments, env=stack.env | released)

        def add(provider, *flags):
            fields = ["--checkpoint=saved", "--checkpoint-every=1", "--outputs=out"]
            fields += ["--kind=on-demand", f"--providers={provider}", *flags]
            return old("add", "--command", command(folder), *fields)["id"]

        old("migrate")
        for market in sandbox.markets:
            market.add("0.30")
        ids = [add(market, "--max-price=5") for market in MARKETS] + [add("local", "--gpu-count=0")]
        worker, beat = [
            stack.spawn(*module_command("workers", role), env=released)
            for role in ("worker", "beat")
        ]
        for job_id in ids:
            until(lambda job_id=job_id: old("show", job_id)["has_checkpoint"], 180, stack.logs)
        spent_usd = old("costs")["total_usd"]

        stack.cli("migrate")
        assert worker.wait(10) != 0, "the migration left the released worker running"
        beat.kill()
        assert spent_usd <= stack.client.costs()["total_usd"] < spent_usd + 0.01
        stack.start()
        (folder / "upgraded").touch()
        for job_id in ids:
            stack.until(job_id, lambda job: job["last_save"])
        (folder / "end").touch()
        for job_id in ids:
            job = stack.ended(job_id)
            stack.client.fetch(job_id, folder / job_id)
            endings = [order["end_reason"] for order in job["orders"]]
            print(job["orders"][0]["provider"], *endings)
            assert endings == ["completed"], job["reason"]
            assert (folder / job_id / "out").read_text() == "2\n"
        assert sorted((folder / "starts").read_text().split()) == sorted(ids)
        assert len(sandbox.ledger.rentals()) == len(MARKETS) and not sandbox.ledger.live()
        print("each job started once and completed, and no machine is left")


if __name__ == "__main__":
    main(*sys.argv[1:])
