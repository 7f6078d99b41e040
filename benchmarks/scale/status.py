"""Time the whole `gpusched status` command with 100,000 jobs stored."""

from statistics import median

from benchmarks import dashboard
from benchmarks.scale.rig import Figure, installation, timed, under

SIZES = {}


def run():
    with installation() as rig:
        dashboard.fill(rig.runtime)
        jobs = rig.one("SELECT count(*) FROM jobs")
        seconds = median(timed(rig.stack.cli, "status") for _ in range(5))
        yield under(f"gpusched status, {jobs} jobs", seconds, 1.5, "s")
        yield Figure("Client.status()", f"{timed(rig.client.status):.2f} s")
