"""Match waiting jobs of 100 shapes against offers that can each be taken once."""

import random
import time
from decimal import Decimal
from functools import partial
from statistics import median
from types import SimpleNamespace

from benchmarks.scale.rig import Figure, installation, timed, under
from gpusched.placement.matching import match
from gpusched.placement.memory import Memory
from gpusched.placement.offer import Offer
from gpusched.placement.plan import Capacity, Line
from gpusched.placement.ranking import Ranker
from gpusched.scheduler.match import match_jobs
from gpusched.scheduler.offer_cache import OFFERS
from gpusched.spec import parse_job
from gpusched.store import markets

SIZES = {"jobs": 10_000, "offers": 5000}
SHAPES = 100
VRAM_GB = {"RTX 3090": 24, "RTX 4090": 24, "RTX 5090": 32, "L40S": 48, "H100 SXM": 80}


def run(jobs, offers):
    chance = random.Random(1)
    stock = [_offer(n, chance) for n in range(offers)]
    shapes = [_shape(n, chance) for n in range(SHAPES)]
    specs = [parse_job({"command": "true", **shape}) for shape in shapes]
    placed = len(_plan(specs, jobs, stock).assignments)
    once, tenfold = (
        median(timed(_plan, specs, count, stock) for _ in range(3)) for count in (jobs, 10 * jobs)
    )
    yield under(f"deciding for {jobs} jobs, {placed} placed", once, 1, "s")
    yield under(f"deciding for {10 * jobs} jobs ({tenfold:.2f} s)", tenfold / once, 12, "times")
    yield from _through_the_database(shapes, jobs, stock)


def _offer(n, chance):
    gpu = chance.choice(list(VRAM_GB))
    return Offer(
        provider="vast",
        id=str(n),
        claims=(str(n),),
        host_id=str(n),
        kind="spot" if n % 2 else "on-demand",
        biddable=bool(n % 2),
        gpu=gpu,
        gpu_count=1,
        vram_gb=VRAM_GB[gpu],
        rent_usd_per_hour=Decimal(chance.randrange(100, 2000)) / 1000,
        disk_usd_per_gb_hour=Decimal("0.0002"),
        cpus=chance.choice((8, 16, 32)),
        memory_gb=chance.choice((32, 64, 128)),
        disk_gb=500,
        country=chance.choice(("US", "DE", "SE", "JP")),
        download_mbps=chance.uniform(200, 2000),
        upload_mbps=chance.uniform(200, 2000),
        cuda=12.8,
        reliability=chance.uniform(0.98, 1),
        verification="verified",
    )


def _shape(n, chance):
    """They overlap widely, so that each must pass over what the others have taken."""
    return {
        "gpu": chance.sample(list(VRAM_GB), chance.randint(1, 5)),
        "max_price": f"{chance.uniform(1, 3):.2f}",
        "kind": "any",
        "disk_gb": 20 + n,
        "cpus": chance.choice((4, 8, 16)),
    }


def _plan(specs, jobs, stock):
    """From nothing: the table of offers, each shape's ranking and the match."""
    ranker = Ranker(stock, Memory([], time.time()), ["vast"], 0.1)
    lines = [
        Line(
            key=str(n),
            spec=spec,
            jobs=(SimpleNamespace(seq=seq) for seq in range(n, jobs, SHAPES)),
            candidates=ranker.rank(spec),
            why_none=partial(ranker.why_none, spec),
        )
        for n, spec in enumerate(specs)
    ]
    return match(lines, Capacity(max_rentals=jobs))


def _through_the_database(shapes, jobs, stock):
    with installation(max_concurrent_jobs=jobs) as rig:
        for shape in shapes:
            rig.sweep("true", jobs // SHAPES, **shape)
        with rig.runtime.db.write() as session:
            state = markets.state(session, "vast")
            state.offers, state.offers_digest = OFFERS.dump_json(stock).decode(), "stock"
            state.scanned_at = rig.runtime.now()
        rounds, made = [], [0]
        while len(made) < 2 or made[-1] > made[-2]:
            rounds.append(timed(match_jobs, rig.runtime))
            made.append(rig.one("SELECT count(*) FROM instances"))
        value = f"{sum(rounds):.1f} s in {len(rounds)} rounds, the longest {max(rounds):.2f} s"
        yield Figure(f"deciding, storing and publishing {made[-1]} orders", value)
        yield Figure("a round in which nothing is free", f"{rounds[-1]:.2f} s")
