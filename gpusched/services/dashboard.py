"""The queries behind the dashboard's pages. These results are not part of the public API."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from gpusched.billing.budgets import daily_left, user_left
from gpusched.periodic import alarms, heartbeat
from gpusched.periodic.alarms import Alarm as Alarm
from gpusched.placement import gpus
from gpusched.placement.budgets import USER_DAILY
from gpusched.results import JobSummary
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import is_fresh
from gpusched.scheduler.offer_cache import price_life_s as price_life_s
from gpusched.services import spend, views
from gpusched.services.alerts import visible as visible_alerts
from gpusched.spec import JobSpec
from gpusched.store import Session, curves, jobs, markets, orders, prices, statistics, users
from gpusched.store.models import Group, Job, Orphan, PriceSeries, ProviderState, Worker
from gpusched.wording import counts_in_words, overall_status

LINES_SHOWN, LINES_CHARTED = 5, 200  # a line is the waiting jobs that have the same requirements

Histories = list[tuple[PriceSeries, Sequence[tuple[float, Decimal | None]]]]


@dataclass(frozen=True)
class Machine:
    """A GPU and count: its price series, and how many jobs and alerts wait at each limit."""

    gpu: str
    gpu_count: int
    series: list[PriceSeries]
    waiting: Counter[Decimal]
    alerts: set[Decimal]


def machines(runtime: Runtime) -> list[Machine]:
    with runtime.db.read() as session:
        lines = statistics.longest_lines(session, LINES_CHARTED, runtime.actor.scope)
        return _machines(runtime, session, lines)


def _machines(
    runtime: Runtime, session: Session, lines: Sequence[tuple[Job, int]]
) -> list[Machine]:
    """Those that most jobs wait for come first, then those with alerts."""
    series = defaultdict(list)
    for each in prices.series(session):
        series[each.gpu, each.gpu_count].append(each)
    alerts = visible_alerts(runtime, session)
    specs = [(JobSpec.model_validate(job.spec), length) for job, length in lines]
    found = []
    for (gpu, count), its_series in series.items():
        waiting: Counter[Decimal] = Counter()
        for spec, length in specs:
            is_its_gpu = any(gpus.matches(name, gpu) for name in spec.gpu or [gpu])
            if spec.price_limit and spec.gpu_count == count and is_its_gpu:
                waiting[spec.price_limit] += length
        alerted = {a.max_price for a in alerts if a.gpu_count == count and gpus.matches(a.gpu, gpu)}
        its_series.sort(key=lambda each: (each.provider, each.kind))
        found.append(Machine(gpu, count, its_series, waiting, alerted))
    return sorted(found, key=lambda each: (-each.waiting.total(), not each.alerts, each.gpu_count))


def of_gpu(known: Sequence[Machine], name: str) -> list[Machine]:
    """The name is read as on the command line."""
    return [each for each in known if name == each.gpu or gpus.matches(name, each.gpu)]


def histories(runtime: Runtime, machine: Machine, since: float) -> Histories:
    recent = [series for series in machine.series if series.seen_at > since]
    with runtime.db.read() as session:
        return [
            (series, prices.history(session, series.id, since, with_gaps=True)) for series in recent
        ]


class Money(NamedTuple):
    usd_per_hour: Decimal
    spent_today: Decimal
    budget: Decimal | None


def _money(runtime: Runtime, session: Session, today: dict[str, Decimal]) -> Money:
    """A member's own, or else the installation's."""
    spent = sum(today.values(), Decimal(0))
    if (owner := runtime.actor.scope) is None:
        rates = [each.usd_per_hour for each in statistics.holdings(session).values()]
        return Money(sum(rates, Decimal(0)), spent, runtime.settings.daily_budget_usd)
    held = {o.instance.id: o.instance.usd_per_hour for o, _ in orders.on_rentals(session, owner)}
    user = users.find(session, owner)
    return Money(sum(held.values(), Decimal(0)), spent, user.daily_budget_usd if user else None)


def _by_day(runtime: Runtime, session: Session, days: int) -> dict[float, dict[str, Decimal]]:
    if (owner := runtime.actor.scope) is None:
        return spend.by_day(session, runtime.now(), days)
    return spend.of_owner_by_day(session, runtime.now(), days, owner)


def spending(
    runtime: Runtime, days: int
) -> tuple[dict[float, dict[str, Decimal]], Money, Decimal | None]:
    """`spend.by_day`, today's figures, and the part of the budget that is not reserved."""
    now = runtime.now()
    with runtime.db.snapshot() as session:
        spent = _by_day(runtime, session, days)
        if user := users.find(session, runtime.actor.scope or ""):
            left = user_left(session, user, now).get(USER_DAILY)
        else:
            left = daily_left(runtime, session, now)
        return spent, _money(runtime, session, spent[max(spent)]), left


class Overview(NamedTuple):
    money: Money
    workers: int
    lines: list[tuple[JobSummary, int]]  # the first job and the length of each of the longest
    most_awaited: list[Machine]  # one, or none if no job waits to rent


def overview(runtime: Runtime) -> Overview:
    with runtime.db.snapshot() as session:
        lines = statistics.longest_lines(session, LINES_CHARTED, runtime.actor.scope)
        heads = views.summaries(runtime, session, [job for job, _ in lines[:LINES_SHOWN]])
        return Overview(
            _money(runtime, session, *_by_day(runtime, session, 1).values()),
            len(heartbeat.live_workers(runtime, session)),
            [(head, length) for head, (_, length) in zip(heads, lines, strict=False)],
            [each for each in _machines(runtime, session, lines)[:1] if each.waiting],
        )


def current_alarms(runtime: Runtime) -> list[Alarm]:
    with runtime.db.read() as session:
        return alarms.current(runtime, session)


def is_pruned(runtime: Runtime, job_id: str) -> bool:
    with runtime.db.read() as session:
        return jobs.get(session, job_id).pruned


def has_metrics(runtime: Runtime, group_id: str) -> bool:
    with runtime.db.read() as session:
        return curves.any_in_group(session, group_id)


def job_counts(runtime: Runtime, group_id: str | None, search: str) -> dict[str, int]:
    with runtime.db.read() as session:
        return jobs.counts(session, [group_id] if group_id else None, search, runtime.actor.scope)


def job_page(
    runtime: Runtime, group_id: str | None, status: str | None, search: str, limit: int, offset: int
) -> tuple[list[JobSummary], dict[str, str]]:
    """Jobs, newest first, and the names of their groups by id."""
    ids = [group_id] if group_id else None
    with runtime.db.read() as session:
        statuses = [status] if status else ()
        found = jobs.newest(session, ids, statuses, limit, offset, search, runtime.actor.scope)
        groups = jobs.groups(session, {job.group_id for job in found if job.group_id} - {group_id})
        return views.summaries(runtime, session, found), {each.id: each.name for each in groups}


class GroupRow(NamedTuple):
    id: str
    name: str
    status: str
    summary: str
    spent: Decimal
    max_cost: Decimal | None
    max_running: int | None
    created_at: float


def _group_rows(session: Session, now: float, found: Sequence[Group]) -> list[GroupRow]:
    spent = spend.by_group(session, now, [group.id for group in found]) if found else {}
    counts = statistics.counts_by_group(session, [group.id for group in found]) if found else {}
    return [
        GroupRow(
            group.id,
            group.name,
            overall_status(counts[group.id]),
            counts_in_words(counts[group.id]),
            spent[group.id],
            group.max_cost,
            group.max_running,
            group.created_at,
        )
        for group in found
    ]


def group(runtime: Runtime, id: str) -> GroupRow | None:
    with runtime.db.read() as session:
        return next(iter(_group_rows(session, runtime.now(), jobs.groups(session, [id]))), None)


def count_groups(runtime: Runtime) -> int:
    with runtime.db.read() as session:
        return statistics.count_groups(session, runtime.actor.scope)


def group_page(runtime: Runtime, limit: int, offset: int) -> list[GroupRow]:
    with runtime.db.read() as session:
        found = statistics.newest_groups(session, limit, offset, runtime.actor.scope)
        return _group_rows(session, runtime.now(), found)


class Providers(NamedTuple):
    providers: list[tuple[ProviderState, str]]  # each with its health
    holdings: dict[str, statistics.Holding]
    orphans: Sequence[Orphan]
    workers: Sequence[Worker]
    now: float


def providers(runtime: Runtime) -> Providers:
    runtime.actor.require_admin("see the providers")
    now = runtime.now()
    with runtime.db.read() as session:
        orphans = markets.orphans(session)
        paused = markets.paused(session, now)
        stuck = {order.instance.provider for order in orders.stuck(session)}

        def health(state: ProviderState) -> str:
            if state.name in paused:
                return "paused"
            if state.name in stuck:
                return "failing"
            if not is_fresh(state, runtime.settings, now):
                return "failing" if state.scan_note else "stale"
            return "failing" if state.list_note else "healthy"

        return Providers(
            [(each, health(each)) for each in markets.states(session) if each.private_pool is None],
            statistics.holdings(session),
            orphans,
            heartbeat.live_workers(runtime, session),
            now,
        )
