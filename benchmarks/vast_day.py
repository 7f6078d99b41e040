"""A day on the sandbox's Vast, on a simulated clock: python -m benchmarks.vast_day [SCENE ...].

The scans, matches, purchases and teardowns are the product's, with its default timers, through
the real adapter over HTTP. Tasks run one at a time, and take no time but for rate limits.
"""

import argparse
import heapq
import itertools
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from unittest import mock

from sqlalchemy import event

from gpusched import Client
from gpusched.lifecycle import engine
from gpusched.providers.rate_limits import DAY_S
from gpusched.sandbox import Sandbox
from gpusched.sandbox.vast import search_quota
from gpusched.scheduler import match, scan
from gpusched.store import instances, steps
from gpusched.store.states import Step

TARGET_S = 300
DROP_LASTS_S = 900
CARDS = (  # name, memory, the lowest usual price of one
    ("RTX 4090", 24, 0.50),
    ("RTX 3090", 24, 0.30),
    ("RTX A4000", 16, 0.20),
    ("RTX 3060", 12, 0.05),
    ("A100 SXM4", 80, 1.40),
    ("A100 PCIE", 40, 0.60),
    ("H100 SXM", 80, 2.40),
    ("Tesla P40", 24, 0.06),
)
SHAPES = {  # a job, and the hosts on which its price drops
    "4090": ({"gpu": "4090", "kind": "any", "max_price": 0.30}, {"gpu": "RTX 4090"}),
    "3090 spot in DE": (
        {"gpu": "3090", "kind": "spot", "regions": ["DE"], "max_price": 0.17},
        {"gpu": "RTX 3090", "country": "DE"},
    ),
    "A100 80GB on demand": (
        {"gpu": "A100 80GB", "kind": "on-demand", "disk_gb": 200, "max_price": 1.0},
        {"gpu": "A100 SXM4"},
    ),
    "4 H100 or H200": (
        {"gpu": ["H100", "H200"], "gpu_count": 4, "kind": "any", "max_price": 6},
        {"gpu": "H100 SXM", "gpu_count": 4},
    ),
    "any 16 GB": ({"min_vram_gb": 16, "kind": "any", "max_price": 0.10}, {"gpu": "RTX A4000"}),
}
UNFIT = ({"cuda": 12.2}, {"disk_gb": 5}, {"verification": "deverified"})


@dataclass(frozen=True)
class Scene:
    quirks: tuple[str, ...] = ()
    workers: int = 1
    jobs: bool = True


HARSH = ("quota_counts_limit", "no_price_filter")
SCENES = {
    "idle": Scene(HARSH, workers=3, jobs=False),
    "rows": Scene(),
    "rows-unfiltered": Scene(("no_price_filter",)),
    "limit-3-workers": Scene(HARSH, workers=3),
}


def _without_syncing(connection, _):
    connection.execute("PRAGMA synchronous=OFF")


class Day:
    """Workers that share one database, each with its own beat, and their agenda."""

    def __init__(self, folder, exits, workers, start_hour, seed):
        self.now = (time.time() // DAY_S + 1) * DAY_S + start_hour * 3600
        exits.enter_context(mock.patch("time.time", lambda: self.now))
        exits.enter_context(mock.patch("gpusched.messaging.rate_limiter.time", self))
        self.random, self._agenda, self._order = random.Random(seed), [], itertools.count()
        self.sandbox = exits.enter_context(Sandbox(folder, ["vast"]))
        self.market = self.sandbox.market()
        self.market.rate_scale, self._has_orders = 1, False
        account = {"vast_url": self.sandbox.url, "vast_api_key": self.market.account.key}
        clients = [
            Client(home=folder / "home", providers=["vast"], max_concurrent_jobs=5, **account)
            for _ in range(workers)
        ]
        self.client = clients[0]
        self.client.migrate()
        self.runtimes = [client._runtime for client in clients]
        for runtime in self.runtimes:
            runtime.send = self._send
            runtime.db.engine.dispose()
            event.listen(runtime.db.engine, "connect", _without_syncing)
            exits.callback(runtime.db.engine.dispose)
            beat = partial(scan.scan_all, runtime)
            self.every(runtime.settings.scan_interval, beat, self.random.uniform(0, 60))
        self.every(self.runtimes[0].settings.poll_interval, self._resend_overdue)

    @property
    def quota(self):
        return search_quota(self.market.account)

    def sleep(self, seconds):
        self.now += seconds

    def after(self, delay_s, act):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), act))

    def every(self, gap_s, act, first_s=0):
        def again():
            self.after(gap_s, again)
            act()

        self.after(first_s, again)

    def run(self, seconds):
        end = self.now + seconds
        while self._agenda[0][0] < end:
            at, _, act = heapq.heappop(self._agenda)
            self.now = max(self.now, at)
            act()
        self.now = max(self.now, end)

    def _send(self, task, queue=None, delay_s=0, **ids):
        runtime = self.random.choice(self.runtimes)
        if task in tuple(Step):
            self._has_orders = True
            work = partial(engine.run_step, runtime, task, ids["order_id"], ids["token"])
        elif task == "scan_market":
            work = partial(scan.scan_market, runtime, ids["provider"], early="early" in ids)
        elif task == "match_jobs":
            work = partial(match.match_jobs, runtime, **ids)
        else:
            return True
        self.after(max(delay_s, 0.01), work)
        return True

    def _resend_overdue(self):
        """The part of reconcile that orders need. Its extra matches are left out."""
        if not self._has_orders:
            return
        runtime = self.runtimes[0]
        with runtime.db.write() as session:
            messages = steps.take_overdue(session, self.now, 10, runtime.settings.lease)
            self._has_orders = bool(instances.providers_in_use(session))
        runtime.send_steps(messages)


@contextmanager
def simulated(workers=1, start_hour=0, seed=0):
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="vast-day-")))
        yield Day(folder, exits, workers, start_hour, seed)


def stock(day, count=600):
    """Prices wander above every job's limit, but for one host in ten that no job can use."""
    usual = {}
    for index in range(count):
        gpu, vram_gb, price = CARDS[index % len(CARDS)]
        fields = {"gpu_count": day.random.choice([1, 1, 2, 4]), "never_boots": True}
        fields["country"] = day.random.choice(["US", "DE", "JP"])
        unfit = day.random.choice(UNFIT) if day.random.random() < 0.1 else {}
        host = day.market.add(1, 1, gpu=gpu, vram_gb=vram_gb, **fields, **unfit)
        usual[host] = price * host.gpu_count * (0.3 if unfit else 1), bool(unfit)
    return usual


class Shoppers:
    """One job of each shape always waits. Now and then some hosts drop below its limit."""

    def __init__(self, day, shapes, mean_gap_s):
        self.day, self.mean_gap_s, self.usual = day, mean_gap_s, stock(day)
        self.waits, self._cheap = defaultdict(list), set()
        day.every(600, self._wander)
        for shape in shapes:
            self._queue(shape)

    def _wander(self):
        for host in self.usual:
            if host not in self._cheap:
                self._reprice(host)

    def _reprice(self, host):
        price = self.usual[host][0] * self.day.random.uniform(1, 2)
        self.day.market.set_price(host, round(price, 4), round(price * 0.7, 4))

    def _queue(self, shape):
        job_id = self.day.client.add(command="true", **SHAPES[shape][0])["id"]
        gap_s = self.day.random.uniform(0.3, 1.7) * self.mean_gap_s
        self.day.after(gap_s, partial(self._drop, shape, job_id))

    def _drop(self, shape, job_id):
        day, (job, like) = self.day, SHAPES[shape]
        fitting = [
            host
            for host, (_, unfit) in self.usual.items()
            if not unfit and all(getattr(host, name) == value for name, value in like.items())
        ]
        hosts = day.random.sample(fitting, day.random.choice([1, 1, 3, 8]))
        kind = day.random.choice(["spot", "on-demand"]) if job["kind"] == "any" else job["kind"]
        for host in hosts:
            rent = Decimal(f"{job['max_price'] * day.random.uniform(0.8, 0.9):.4f}")
            day.market.set_price(host, **{"spot" if kind == "spot" else "price": rent})
        self._cheap.update(hosts)
        self._await(shape, job_id, hosts, day.now)

    def _await(self, shape, job_id, hosts, dropped_at):
        day = self.day
        is_bought = any(host.live for host in hosts)
        if not is_bought and day.now - dropped_at < DROP_LASTS_S:
            return day.after(1, partial(self._await, shape, job_id, hosts, dropped_at))
        self.waits[shape].append(day.now - dropped_at if is_bought else float("inf"))
        day.client.cancel(job_id)
        self._cheap.difference_update(hosts)
        for host in hosts:
            self._reprice(host)
        self._queue(shape)


@dataclass
class Result:
    waits: dict  # by shape, the seconds from each drop to its purchase
    rows: int
    refusals: int

    @property
    def worst_s(self):
        return max(itertools.chain([0], *self.waits.values()))


def play(scene, hours=24, start_hour=0, mean_gap_s=1200):
    with simulated(scene.workers, start_hour) as day:
        day.market.quirks.update(scene.quirks)
        day.quota.used = day.quota.rows * start_hour // 24
        shoppers = Shoppers(day, SHAPES if scene.jobs else (), mean_gap_s)
        day.run(hours * 3600 - 1)
        return Result(dict(shoppers.waits), day.quota.used, day.quota.refusals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(SCENES))
    met = True
    for name in parser.parse_args().scenes or SCENES:
        result = play(SCENES[name])
        print(f"{name}: {result.rows:,} rows used, {result.refusals} searches refused")
        everything = {"all": [*itertools.chain(*result.waits.values())]} if result.waits else {}
        for shape, waits in (result.waits | everything).items():
            figures = f"median {statistics.median(waits):.0f} s, worst {max(waits):.0f} s"
            print(f"  {shape}: {len(waits)} drops, bought after {figures}", flush=True)
        met &= not result.refusals and result.worst_s <= TARGET_S
    raise SystemExit(0 if met else "MISSED: a search was refused, or a drop waited over 5 minutes")


if __name__ == "__main__":
    main()
