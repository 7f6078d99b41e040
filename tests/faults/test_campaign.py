import json
import subprocess
import sys
from pathlib import Path

from benchmarks.faults import report
from benchmarks.faults.scene import MAX_PRICE
from gpusched.settings import MARKETS
from tests.support.needs import need

POLL_S = 1
SLICE = f"--seed 1 --jobs 14 --faults 20 --at-once 14 --poll-s {POLL_S} --job-s 4"


def test_a_slice_of_the_campaign_breaks_no_promise(tmp_path):
    need("redis-server")
    need("initdb", "postgresql")
    kept = tmp_path / "kept"

    # Its exit code also judges the 1% and the two rounds, which a busy machine can miss.
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.faults", *SLICE.split(), "--keep", kept],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )

    assert (kept / "results.json").exists(), done.stderr
    results = json.loads((kept / "results.json").read_text())
    assert results.keys() == {"production", "embedded"}
    for result in results.values():
        assert not any(result["violations"].values()), done.stdout
        assert result["jobs"]["completed"] >= 5
        assert result["points_crashed"]
        assert len(result["faults"]) >= 8
        assert result["late_rounds"].keys() == set(MARKETS)
    # A rental's start and its end are each known to about one poll.
    rentals = sum(sum(result["rentals"].values()) for result in results.values())
    tolerance = rentals * 2 * POLL_S * float(MAX_PRICE) / 3600
    cost = report.total_cost(results.values())
    assert abs(cost["booked"] - cost["billed"]) < tolerance < cost["billed"], done.stdout
