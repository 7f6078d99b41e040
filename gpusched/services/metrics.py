"""Prometheus metrics, read from the database and the broker at each scrape.

They describe the whole installation, so any one dashboard gives them all.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import SupportsFloat

from kombu.exceptions import ChannelError, OperationalError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpusched.messaging import broker
from gpusched.periodic import alarms
from gpusched.remote.run_status import Activity
from gpusched.runtime import Runtime
from gpusched.services import spend
from gpusched.store import Session, coordination, jobs, markets, orders, statistics
from gpusched.store.states import Step

STEPS = tuple(map(str, Step))


def _gauge(name: str, meaning: str, value: SupportsFloat) -> Metric:
    return GaugeMetricFamily(f"gpusched_{name}", meaning, float(value))


def _by(
    label: str,
    name: str,
    meaning: str,
    values: Mapping[str, SupportsFloat],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"gpusched_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


class Metrics(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterable[Metric]:
        runtime, now = self._runtime, self._runtime.now()
        with runtime.db.read() as session:
            workers = coordination.workers(session, now)
            found = [
                _gauge("workers", "Workers with a recent heartbeat", len(workers)),
                *_work(session, now),
                *_money(session, now, runtime.settings.daily_budget_usd),
                *_providers(session, now),
                *_activity(session),
                _gauge(
                    "alarms",
                    "Grave alarms, as `status` lists them",
                    sum(each.is_grave for each in alarms.current(runtime, session)),
                ),
            ]
        own_queues = sorted({broker.host_queue(worker.host) for worker in workers})
        lengths = _queue_lengths(runtime, [broker.QUEUE, broker.TRANSFER_QUEUE, *own_queues])
        return [
            *found,
            _gauge("broker_up", "Whether the broker answers", bool(lengths)),
            _by("queue", "queue_length", "Messages that no worker has taken", lengths),
        ]


def _work(session: Session, now: float) -> Iterator[Metric]:
    yield _by("status", "jobs", "Jobs, excluding removed ones", jobs.counts(session))
    at_step = dict.fromkeys(STEPS, 0) | statistics.orders_by_step(session)
    yield _by("step", "open_orders", "Orders that have not closed", at_step)
    due_since = statistics.longest_due(session, now)
    lag = {step: now - due_since.get(step, now) for step in STEPS}
    yield _by("step", "step_lag_seconds", "The longest wait of a due step for a worker", lag)
    stuck = len(orders.stuck(session))
    yield _gauge("stuck_teardowns", "Machines that could not be ended in time", stuck)
    orphans = len(markets.orphans(session))
    yield _gauge("orphans", "Machines that look like ours and have no order", orphans)


def _money(session: Session, now: float, budget: Decimal | None) -> Iterator[Metric]:
    zeros = dict.fromkeys((state.name for state in markets.states(session) if state.listed_at), 0)
    rates = {name: each.usd_per_hour for name, each in statistics.holdings(session).items()}
    yield _by("provider", "usd_per_hour", "The rates of open orders and orphans", zeros | rates)
    today = spend.today(session, now)
    yield _by("provider", "spent_today_usd", "Spent since midnight UTC", zeros | today)
    if budget is not None:
        yield _gauge("daily_budget_usd", "GPUSCHED_DAILY_BUDGET_USD", budget)


def _providers(session: Session, now: float) -> Iterator[Metric]:
    states = [state for state in markets.states(session) if state.private_pool is None]
    tried = [state for state in states if state.scanned_at or state.scan_note]
    ages = {state.name: now - (state.scanned_at or -math.inf) for state in tried}
    yield _by("provider", "scan_age_seconds", "Since the start of the last successful scan", ages)
    errors = {state.name: state.errors for state in states}
    yield _by(
        "provider", "provider_errors", "Failed scans and listings", errors, CounterMetricFamily
    )
    halted = markets.paused(session, now)
    paused = {state.name: state.name in halted for state in states}
    yield _by("provider", "provider_paused", "Whether buying there is paused", paused)


def _activity(session: Session) -> Iterable[Metric]:
    def family(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"gpusched_{name}", meaning, labels=["job_id", "provider"])

    quiet = family("job_idle_seconds", "Since a running job's last GPU use or output")
    use = family("gpu_utilization_ratio", "How busy a running job's GPUs are, from 0 to 1")
    memory = family("gpu_memory_used_bytes", "The used memory of a running job's GPUs")
    for job_id, provider, stored in statistics.samples(session):
        labels, sample = [job_id, provider], Activity(**stored or {})
        quiet.add_metric(labels, sample.quiet_s)
        if sample.gpu_percent is not None:
            use.add_metric(labels, sample.gpu_percent / 100)
            memory.add_metric(labels, round((sample.memory_used_gb or 0) * 2**30))
    return quiet, use, memory


def _queue_lengths(runtime: Runtime, queues: Iterable[str]) -> dict[str, int]:
    """Empty when the broker is down."""
    lengths = {}
    with runtime.celery.connection_for_read() as connection:
        try:
            connection.ensure_connection(max_retries=0)
            for queue in queues:
                try:
                    found = connection.default_channel.queue_declare(queue, passive=True)
                    lengths[queue] = found.message_count
                except ChannelError:  # Redis has no key for an empty list
                    lengths[queue] = 0
        except (OperationalError, *connection.connection_errors):
            return {}
    return lengths
