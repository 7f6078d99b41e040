"""An installation that has been full for a day, without waiting a day."""

import math
import secrets
from decimal import Decimal

import redis
from sqlalchemy import select

from benchmarks.scale import simulated
from gpusched.lifecycle.allocations import monitor
from gpusched.lifecycle.engine import ACCESS, MONITOR
from gpusched.providers.runpod import scripts
from gpusched.remote.access import Access, SshTarget
from gpusched.scheduler import match, scan
from gpusched.store.models import Order

JOB_S = 20 * 3600
SHAPES = 100
CENTRES = 40


def fill(rig, live, waiting, chance):
    """Real jobs and real matches. The orders are then rented directly, and given an age."""
    runtime = rig.runtime
    hosts = [rig.market.add("0.30", stock=2 * live) for _ in range(CENTRES)]
    for shape in range(SHAPES):
        rig.sweep(f"sleep {JOB_S}", math.ceil((live + waiting) / SHAPES), disk_gb=20 + shape)
    while rig.one("SELECT count(*) FROM orders") < live:
        scan.refresh(runtime, "runpod", [])
        match.match_jobs(runtime)
    centres = {host.extra["centre"]: host for host in hosts}
    with runtime.db.read() as session:
        orders = session.scalars(select(Order)).all()
    for order in orders:
        rental = _rent(rig, order, centres[order.offer["details"]["centre"]])
        _age(rig, order, rental, chance)
    with runtime.db.write() as session:
        session.add_all(orders)
    rig.rows("VACUUM ANALYZE")
    redis.Redis.from_url(rig.redis.url).flushall()
    return orders


def _rent(rig, order, host):
    # A listing repeats each pod's start command and key, which is most of its weight.
    extra = {
        "args": scripts.start_command(rig.sandbox.url, order.label, 3000),
        "env": {"PUBLIC_KEY": rig.runtime.ssh_keys[1]},
    }
    pod = {"id": secrets.token_hex(7), "label": order.label, "ports": ["22/tcp"], "extra": extra}
    rental = rig.market.rent(rig.market.account, host, **pod)
    rig.market.change(rental, "running")
    return rental


def _age(rig, order, rental, chance):
    now, settings = rig.runtime.now(), rig.runtime.settings
    age_s = chance.uniform(0, JOB_S)
    began = rental.created_at = now - age_s
    simulated.begin(rig.simulated, order.label, began, JOB_S)
    order.created_at = order.create_sent_at = order.create_done_at = order.seen_at = began
    order.held_from = order.rent_from = order.started_at = began
    order.step, order.elapsed_s, order.host_key = MONITOR, age_s, "simulated"
    order.machine_id, order.machine_state = rental.id, "running"
    order.account = rig.runtime.provider("runpod").account
    access = Access(ssh=SshTarget(host="127.0.0.1", port=rental.ssh_port, user=rental.user))
    order.access = ACCESS.dump_python(access, mode="json")
    gap_s = min(max(age_s * monitor.LOOK_EVERY, settings.poll_interval), settings.max_look_interval)
    order.next_run_at, order.hinted_at = now + chance.uniform(0, gap_s), 0
    ahead_s = chance.uniform(0.5, 1) * settings.reserve_ahead
    order.funded_until = now + ahead_s
    order.reserved_usd = order.usd_per_hour * Decimal(age_s + ahead_s) / 3600
