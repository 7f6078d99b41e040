"""Reads what is in use, what is in its cooldown and what money is left."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from gpusched.billing import budgets
from gpusched.placement.plan import Capacity, Owner
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.store import Session, instances, jobs, markets, orders, users
from gpusched.store.models import Group, ProviderState
from gpusched.store.states import EndReason

ORPHAN_PAUSE = "it has a machine with our label and no order; see `gpusched reap`"
# After these the same offer may be taken again as soon as a newer scan shows it.
TEMPORARY = frozenset({EndReason.REPRICED, EndReason.PREEMPTED})
HOST_AT_FAULT = frozenset(
    {EndReason.LOST, EndReason.BAD_HOST, EndReason.TOO_SLOW, EndReason.OVERPRICED}
)
OFFER_AT_FAULT = HOST_AT_FAULT | {EndReason.OFFER_GONE, EndReason.NOT_CREATED, EndReason.ERROR}


def read(
    runtime: Runtime,
    session: Session,
    states: Sequence[ProviderState],
    groups: Sequence[Group],
    now: float,
) -> Capacity:
    settings = runtime.settings
    paused = {s.name: s.pause_reason or "" for s in states if s.paused_until > now}
    paused |= {o.provider: ORPHAN_PAUSE for o in markets.orphans(session) if o.label}
    if full := disk_space.full_disk(runtime):
        paused |= dict.fromkeys(runtime.markets_in_use(), full)
    capacity = Capacity(
        max_rentals=settings.max_concurrent_jobs,
        rentals=instances.open_rentals(session),
        ending_rentals=instances.ending_rentals(session),
        claims=instances.claims(session),
        busy_hosts=instances.busy_hosts(session),
        paused=paused,
        daily_left=budgets.daily_left(runtime, session, now),
        group_left=budgets.group_left(session, groups),
        reserve_ahead_s=settings.reserve_ahead,
        wind_down_s=runtime.wind_down_s,
    )
    running = jobs.running_by_group(session, [group.id for group in groups])
    capacity.active_groups = {group.id for group in groups if group.id in running}
    capacity.group_slots = {
        group.id: group.max_running - running.get(group.id, 0)
        for group in groups
        if group.max_running
    }

    scanned_at = {state.name: state.scanned_at or 0 for state in states}
    since = now - settings.cooldown
    # The ranking learns that a host is bad only when the offer cache is next renewed.
    unranked_since = now // settings.scan_interval * settings.scan_interval
    for row in orders.recent_endings(session, min(since, unranked_since)):
        provider, offer_id, kind, host_id, rental, end, ended_at, closed_at = row
        if (closed_at or now) < since and not (rental and end == EndReason.BAD_HOST):
            continue
        unseen_since = rental and end in TEMPORARY and ended_at >= scanned_at.get(provider, 0)
        if unseen_since or end in OFFER_AT_FAULT:
            capacity.offers_in_cooldown.add(f"{provider}/{offer_id}/{kind}")
        pool_said_no = not rental and end == EndReason.OFFER_GONE and provider != "local"
        if host_id and (end in HOST_AT_FAULT or pool_said_no):
            capacity.hosts_in_cooldown.add((provider, host_id))
        elif pool_said_no:  # a cluster at its submit limit, or whose login node is down
            paused.setdefault(provider, "its last job submission failed")
    return capacity


def owners(session: Session, waiting: Collection[str], now: float) -> dict[str, Owner]:
    """Empty where there are no users. Limits are read only for those whose jobs are `waiting`."""
    if not (known := users.everyone(session)):
        return {}
    found: dict[str, Owner] = defaultdict(Owner)
    for name, machines, ending in instances.by_owner(session):
        found[name] = Owner(machines=machines, ending_machines=ending)
    for name in waiting if len(waiting) > 1 else ():
        found[name].served_at = instances.last_given_at(session, name)
    for user in (each for each in known if each.name in waiting):
        owner = found[user.name]
        owner.max_machines = user.max_machines
        owner.budgets_left = budgets.user_left(session, user, now)
        owner.pools = None if user.is_admin else user.grants.get("pools", ())
    return found
