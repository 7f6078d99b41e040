"""An installation that has been full for a day, without waiting a day."""

import math
import secrets
from decimal import Decimal

import redis

from benchmarks.scale import simulated
from gpusched.billing import budgets
from gpusched.lifecycle.allocations import monitor
from gpusched.lifecycle.context import ACCESS
from gpusched.providers.runpod import scripts
from gpusched.remote.access import Access, SshTarget
from gpusched.scheduler import match, scan
from gpusched.store import orders
from gpusched.store.models import Curve
from gpusched.store.states import AllocationState, InstanceState

JOB_S = 20 * 3600
SHAPES = 100
CENTRES = 40


def fill(rig, live, waiting, chance, metrics):
    """Real jobs and real matches. The orders are then rented directly, and given an age."""
    runtime = rig.runtime
    if metrics:
        (rig.simulated / simulated.WITH_METRICS).touch()
    hosts = [rig.market.add("0.30", stock=2 * live) for _ in range(CENTRES)]
    for shape in range(SHAPES):
        fields = {"disk_gb": 20 + shape, "metrics": "loss" if metrics else None}
        if shape % 5 == 0:
            # Far enough off for the whole queue to make it, so that each of them is planned for.
            due_s = 2 * JOB_S * (1 + waiting / live) + 60 * shape
            fields |= {"deadline": runtime.now() + due_s, "placement": {"compute_s": JOB_S}}
        rig.sweep(f"sleep {JOB_S}", math.ceil((live + waiting) / SHAPES), **fields)
    while rig.one("SELECT count(*) FROM instances") < live:
        scan.refresh(runtime, "runpod", [])
        match.match_jobs(runtime)
    centres = {host.extra["centre"]: host for host in hosts}
    with runtime.db.read() as session:
        made = orders.find(session, orders.ORDERS)
    amounts = []
    for order in made:
        rental = _rent(rig, order.instance, centres[order.instance.offer["details"]["centre"]])
        amounts.append((order.attempt, _age(rig, order, rental, chance)))
    with runtime.db.write() as session:
        session.add_all(row for order in made for row in order)
        session.add_all(filter(None, map(_curve, made)) if metrics else ())
        budgets.commit(session, amounts, runtime.now())
    rig.rows("VACUUM ANALYZE")
    redis.Redis.from_url(rig.redis.url).flushall()
    return made


def _curve(order):
    """As long as the order's curve would be by now, after thinning."""
    reports = order.allocation.log_offset // simulated.LINE_BYTES
    steps = range(0, reports, max(reports // 400, 1))
    points = [(step, round(1 / (step + 1), 6), step * simulated.REPORT_S) for step in steps]
    ids = {"job_id": order.attempt.job_id, "attempt_id": order.id, "name": "loss"}
    last = dict(zip(("last_step", "last_value"), points[-1], strict=False)) if points else None
    return last and Curve(**ids, **last, from_file=False, axis="step", points=points)


def _rent(rig, instance, host):
    # A listing repeats each pod's start command and key, which is most of its weight.
    extra = {
        "args": scripts.start_command(rig.sandbox.url, instance.label, 3000),
        "env": {"PUBLIC_KEY": rig.runtime.ssh_keys[1]},
    }
    pod = {"id": secrets.token_hex(7), "label": instance.label, "ports": ["22/tcp"], "extra": extra}
    rental = rig.market.rent(rig.market.account, host, **pod)
    rig.market.change(rental, "running")
    return rental


def _age(rig, order, rental, chance):
    """Returns what the order has spent and reserved by that age."""
    (instance, attempt, allocation), settings = order, rig.runtime.settings
    now, age_s = rig.runtime.now(), chance.uniform(0, JOB_S)
    began = rental.created_at = now - age_s
    simulated.begin(rig.simulated, instance.label, began, JOB_S)
    instance.created_at = instance.create_sent_at = instance.create_done_at = began
    instance.seen_at = instance.held_from = instance.rent_from = attempt.created_at = began
    instance.state, instance.next_run_at, instance.host_key = InstanceState.READY, None, "simulated"
    instance.machine_id, instance.machine_state = rental.id, "running"
    instance.account = rig.runtime.provider("runpod").account
    access = Access(ssh=SshTarget(host="127.0.0.1", port=rental.ssh_port, user=rental.user))
    instance.access = ACCESS.dump_python(access, mode="json")
    allocation.state = AllocationState.STAGING
    allocation.state = AllocationState.RUNNING
    allocation.started_at, allocation.elapsed_s = began, age_s
    allocation.log_offset = int(age_s / simulated.REPORT_S) * simulated.LINE_BYTES
    gap_s = min(max(age_s * monitor.POLL_SHARE, settings.poll_interval), settings.max_look_interval)
    allocation.next_run_at = now + chance.uniform(0, gap_s)
    ahead_s = chance.uniform(0.5, 1) * settings.reserve_ahead
    attempt.funded_until = now + ahead_s
    return instance.usd_per_hour * Decimal(age_s + ahead_s) / 3600
