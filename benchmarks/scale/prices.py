"""Weigh a year of history in which every price changes at every scan."""

import time

from benchmarks.scale.rig import Figure, installation, under
from gpusched.store import prices
from gpusched.store.prices import DAY, HOUR

SIZES = {"series": 1000, "sample": 40}
LAST_DAYS = 2
_SERIES = """
    INSERT INTO price_series (id, provider, gpu, gpu_count, kind, stock, seen_at)
    SELECT n, 'vast', 'GPU ' || n, 1, 'spot', 1, 0 FROM generate_series(1, :sample) n
"""
_SCANS = """
    INSERT INTO price_points (series_id, at, usd_per_hour)
    SELECT n, at, 200000 + random() * 100000
    FROM generate_series(CAST(:start AS bigint), :end - 1, 60) at, generate_series(1, :series) n
    ORDER BY at
"""
_COPY = """
    INSERT INTO price_points (series_id, at, usd_per_hour)
    SELECT n, at, usd_per_hour FROM price_points, generate_series(2, :sample) n ORDER BY at
"""


def run(series, sample):
    """One series lives the year and is copied; then all live on, to count their dead rows too."""
    with installation() as rig:

        def live(count, start, end, step_s):
            for at in range(start, end, step_s):
                if (at - start) % DAY == 0:
                    with rig.runtime.db.write() as session:
                        prices.repack(session)
                rig.rows(_SCANS, start=at, end=at + step_s, series=count)
                with rig.runtime.db.write() as session:
                    for series_id in range(1, count + 1):
                        prices.roll_up(session, series_id, at + step_s)
                rig.rows("VACUUM ANALYZE price_points")  # as autovacuum would, given the time

        now = int(time.time())
        rig.rows(_SERIES, sample=sample)
        live(1, now - 366 * DAY, now, 2 * DAY)
        rig.rows(_COPY, sample=sample)
        live(sample, now, now + LAST_DAYS * DAY, HOUR)
        points = rig.one("SELECT count(*) FROM price_points") / sample
        each_mb = rig.one("SELECT pg_total_relation_size('price_points')") / sample / 1e6
        yield Figure("one series", f"{points:.0f} points, {each_mb * 1000:.0f} kB with its index")
        yield under(f"{series} series, from a sample of {sample}", each_mb * series, 200, "MB")
