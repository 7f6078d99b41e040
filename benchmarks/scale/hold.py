"""Hold many live orders and waiting jobs while machines are lost; this is also the soak."""

import math
import random
import time
from collections import Counter
from statistics import median

import psutil
import redis

from benchmarks.scale import seeding
from benchmarks.scale.rig import Figure, cpu_s, exactly, installation, megabytes, under
from gpusched.messaging.broker import QUEUE, TRANSFER_QUEUE
from gpusched.sandbox.faults import Quota

SIZES = {"live": 10_000, "waiting": 50_000, "seconds": 600, "losses": 120, "quota": 180}
SIZES["metrics"] = 1  # 0 makes the jobs silent
CALM_S = 20  # without losses, at the start and at the end
ALLOWED_GROWTH = {
    "worker MB": 20,
    "open files": 10,
    "messages queued": 10,
    "steps 5 s overdue": 10,
    "timers": None,  # one for each step due within a poll, so more as orders get younger
    "timers beyond the steps that are due": 10,
}
_STATE = """
    WITH steps AS (
        SELECT next_run_at, message_at FROM instances WHERE next_run_at > 0 AND lease_until < :now
        UNION ALL
        SELECT next_run_at, message_at FROM allocations WHERE next_run_at > 0 AND lease_until < :now
    )
    SELECT (SELECT count(*) FROM attempts JOIN instances USING (id)
            WHERE live AND machine_id IS NOT NULL),
           (SELECT count(*) FROM steps WHERE message_at > 0),
           (SELECT count(*) FROM jobs WHERE status = 'pending'),
           (SELECT count(*) FROM steps WHERE next_run_at < :now - 5)
"""
_LOST = (
    "SELECT machine_id, ended_at FROM attempts JOIN instances USING (id) WHERE end_reason = 'lost'"
)
_WITH_DEADLINES = """
    SELECT status, count(*) FROM jobs
    WHERE spec ->> 'deadline' IS NOT NULL AND finished_at IS NULL GROUP BY 1
"""


def run(live, waiting, seconds, losses, quota, metrics):
    chance = random.Random(1)
    spare = live // 50  # so that as many run, and as many wait, at every moment
    with installation(max_concurrent_jobs=live + spare, daily_budget_usd=10**6) as rig:
        orders = seeding.fill(rig, live + spare, waiting + 2 * spare, chance, metrics)
        rig.market.quota = Quota(quota)
        lasting = [i for i, _, run in orders if run.elapsed_s < seeding.JOB_S - 2 * seconds]
        doomed = [rig.market.rentals[o.machine_id] for o in chance.sample(lasting, losses)]
        worker = psutil.Process(rig.start(simulated=True)[0].pid)

        began, cpu_before, steps_before = time.time(), cpu_s(worker), rig.steps()
        psutil.cpu_percent()
        moments = sorted(began + chance.uniform(CALM_S, seconds - CALM_S) for _ in doomed)
        samples = _soak(rig, worker, began + seconds, list(zip(moments, doomed, strict=True)))
        yield Figure("both cores busy", f"{psutil.cpu_percent():.0f}%")
        yield Figure("worker CPU", f"{(cpu_s(worker) - cpu_before) / seconds:.0%} of a core")
        yield Figure("steps", f"{(rig.steps() - steps_before) / seconds:.1f} a second")

        for name, least in (("orders with a machine", live), ("waiting jobs", waiting)):
            held = [sample[name] for sample in samples]
            value = f"median {median(held):.0f}, least {min(held)}"
            yield Figure(name, value, f"{least}", min(held) >= least)
        for status, count in rig.rows(_WITH_DEADLINES):
            yield Figure(f"{status} jobs with a deadline", str(count))
        yield from _losses(rig, doomed)
        peak = max(sample["worker MB"] for sample in samples)
        yield under(f"worker memory per order ({peak:.0f} MB at most)", peak / live, 0.5, "MB")
        yield from _flatness(samples)
        yield from _calls(rig, began, seconds, quota)
        yield from _aftermath(rig, losses)


def _soak(rig, worker, end_at, losses):
    broker, samples = redis.Redis.from_url(rig.redis.url), []
    ticks = [(at, None) for at in range(math.ceil(time.time()), int(end_at), 3)]
    for at, rental in sorted(losses + ticks, key=lambda due: due[0]):
        time.sleep(max(at - time.time(), 0))
        if rental:
            rig.market.vanish(rental)
            continue
        live, due, waiting, overdue = rig.rows(_STATE, now=rig.runtime.now())[0]
        timers = broker.hlen("unacked")
        samples.append(
            {
                "orders with a machine": live,
                "waiting jobs": waiting,
                "worker MB": megabytes(worker),
                "open files": worker.num_fds(),
                "messages queued": broker.llen(QUEUE) + broker.llen(TRANSFER_QUEUE),
                "timers": timers,
                "timers beyond the steps that are due": timers - due,
                "steps 5 s overdue": overdue,
            }
        )
    return samples


def _losses(rig, doomed):
    noticed = dict(rig.rows(_LOST))
    delays = sorted(noticed.get(each.id, math.inf) - each.ended_at for each in doomed)
    yield Figure(f"{len(delays)} losses", f"median {median(delays):.1f} s, most {delays[-1]:.1f} s")
    yield under("a loss is noticed, p99", delays[math.ceil(0.99 * len(delays)) - 1], 15, "s")


def _flatness(samples):
    """The median of each fifth of the run. The first is the warm-up."""
    fifth = len(samples) // 5
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in samples]
        medians = [median(values[n * fifth : (n + 1) * fifth]) for n in range(5)]
        value = f"{', '.join(f'{each:.0f}' for each in medians)} (most {max(values):.0f})"
        if allowed is None:
            yield Figure(name, value)
        else:
            target = f"grows by at most {allowed} after the first fifth"
            yield Figure(name, value, target, medians[-1] - medians[1] <= allowed)


def _calls(rig, began, seconds, quota):
    calls = [call for call in rig.sandbox.ledger.calls() if call.at >= began]
    kinds = Counter(call.operation for call in calls).most_common()
    yield Figure("calls a minute", ", ".join(f"{k} {n * 60 / seconds:.1f}" for k, n in kinds))
    minutes = Counter((call.at - calls[0].at) // 60 for call in calls).values()
    yield Figure("calls in each minute", ", ".join(map(str, minutes)))
    refused = sum(call.too_fast for call in calls)
    yield exactly(f"calls refused by a quota of {quota} a minute", refused, 0)


def _aftermath(rig, losses):
    ends = dict(rig.rows("SELECT end_reason, count(*) FROM attempts WHERE NOT live GROUP BY 1"))
    yield Figure("orders ended", str(ends))
    yield exactly("orders ended as lost", ends.get("lost", 0), losses)
    closed = {label for (label,) in rig.rows("SELECT label FROM instances WHERE closed_at > 0")}
    leaked = sum(rental.label in closed for rental in rig.sandbox.ledger.live())
    yield exactly("machines of closed orders", leaked, 0)
    yield Figure("warnings logged", f"{len(rig.complaints())} {rig.complaints()[:3]}")
