"""Add jobs from one process: by `launch.delay()`, and as one sweep."""

import os
from unittest.mock import patch

from benchmarks.scale.rig import RENTAL, Figure, exactly, installation, timed, under
from gpusched.client.producer import launch

SIZES = {"calls": 2000, "sweep": 10_000}
CALLS_PER_S = 300


def run(calls, sweep):
    with installation() as rig, patch.dict(os.environ, rig.stack.env, clear=True):
        rig.market.add("0.90")  # too dear, so that the jobs wait

        def launch_all():
            for n in range(calls):
                launch.delay(command=f"python train.py --seed {n}", **RENTAL)

        def rate(name):
            per_s = calls / timed(launch_all)
            target = f"at least {CALLS_PER_S}"
            return Figure(name, f"{per_s:.0f} a second", target, per_s >= CALLS_PER_S)

        yield rate("launch.delay() with no worker up")
        rig.start()
        yield rate("launch.delay() with a worker matching")

        file = rig.stack.work / "sweep.toml"
        file.write_text(
            'command = "python train.py --seed {seed}"\ngpu = "RTX 4090"\nmax_price = 0.5\n'
            f"[sweep]\nseed = {list(range(sweep))}\n"
        )
        yield under(f"gpusched add, {sweep} jobs", timed(rig.stack.cli, "add", file), 5, "s")
        yield exactly("jobs stored", rig.one("SELECT count(*) FROM jobs"), 2 * calls + sweep)
