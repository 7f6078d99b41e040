"""The faults. Each runs in a thread of its own, and counts only once it has really happened."""

import itertools
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from gpusched.settings import MARKETS
from gpusched.store.states import Step

STEPS = tuple(Step)
TASKS = (*STEPS, "reconcile", "watch_provider", "match_jobs", "scan_market")
FREEZING_POINTS = (
    *(f"before {market}.create" for market in MARKETS),
    *("after *.create", "before *.terminate", "after *.terminate", "before host.start"),
    *(
        "begin commit launch._buy",
        "begin commit staging.stage_and_start",
        "begin commit teardown._close",
    ),
    "begin commit cleaning._leave",
    *("before commit leases._renew", "before commit match._apply"),
)
# Points are known by their function's name, so the verdict checks that each is still reached.
NAMED_POINTS = (
    *FREEZING_POINTS,
    *(f"step {step}" for step in STEPS),
    *(f"send {task}" for task in TASKS),
)
RISE = 10  # dollars an hour, which takes every on-demand price over the limit
# The large clouds' on-demand prices come from a cached catalogue, and are not quoted anew.
QUOTING = [market for market in MARKETS if market not in ("gcp", "aws")]
OPERATIONS = ("create", "delete", "list", "get", "search")
SERVED = [(m, op) for op in OPERATIONS for m in MARKETS if (m, op) != ("clore", "get")]


@dataclass(frozen=True)
class Rise:
    market: str
    began_at: float
    ended_at: float
    order_id: str  # had been matched at the old price, and not yet quoted


class Over(Exception):
    """The jobs ended before this fault found its moment."""


def _await(run, condition):
    while not (value := condition()):
        if run.calm.wait(0.05):
            raise Over
    return value


@contextmanager
def _trap(run, action, pattern):
    name = run.traps.set(action, pattern)
    try:
        yield _await(run, lambda: run.traps.report(name))
    finally:
        run.traps.withdraw(name)
        run.traps.release(name)


@contextmanager
def _failing(run, market, operation, kind, **options):
    fault = run.sandbox.market(market).fail(operation, kind, **options)
    try:
        _await(run, lambda: fault.hits)
        yield
    finally:
        fault.clear()


def _running_rental(run, random, fits=lambda rental: True):
    found = _await(run, lambda: [r for r in run.live() if r.state == "running" and fits(r)])
    rental = random.choice(found)
    return run.sandbox.market(rental.market), rental


def spring(action, run, random, pattern):
    with _trap(run, action, pattern) as where:
        return where["point"]


def kill(run, random, role):
    _await(run, lambda: run.crew.kill(random.choice(run.crew.pids(role))))
    return role


def freeze(run, random, target):
    role, length = target.split()
    with run.crew.frozen(random.choice(run.crew.pids(role))) as stopped:
        time.sleep(run.plan.written_off_s if length == "long" else run.plan.lease_s / 2)
    return target if stopped else None


def freeze_at(run, random, pattern):
    with ExitStack() as freezing:
        with _trap(run, "hold", pattern) as where:
            stopped = freezing.enter_context(run.crew.frozen(where["pid"]))
        time.sleep(run.plan.written_off_s)
    return where["point"] if stopped else None


def take_workers_down(run, random, _):
    """As when a laptop sleeps."""
    _running_rental(run, random)
    with run.crew.down():
        run.outages.append((time.time(), time.time() + run.plan.outage_s))
        time.sleep(run.plan.outage_s)
        run.parked |= {each for each in run.live() if each.state == "stopped"} - run.harmed
    return "every worker and beat"


def restart(run, random, name):
    with run.restarting:
        run.servers[name].stop()
        time.sleep(random.uniform(0, run.plan.poll_s))
        run.servers[name].start()
    return name


def spoil(kind, run, random, call):
    """For a while, and a 500 comes as often after the call has taken effect as before."""
    after = kind == "lost" or (kind == "500" and random.random() < 0.5)
    with _failing(run, *call, kind, after=after, times=random.randint(1, 3), seconds=0.5):
        run.calm.wait(run.plan.lease_s)
    return " ".join(call)


def list_late(run, random, name):
    """A create's reply is lost, and new rentals stay unlisted for about the grace, or far over."""
    market = run.sandbox.market(name)
    with _failing(run, name, "create", "lost"):
        began, delay_s = time.time() - 0.2, run.plan.grace_s * random.choice([0.5, 3])
        # Raised with the clock, so that no rental that was listed disappears again.
        while (age_s := time.time() - began) < delay_s:
            market.listing_delay_s = age_s
            time.sleep(0.05)
        market.listing_delay_s = 0
    return name


def create_late(run, random, name):
    with _failing(run, name, "create", "hold"):
        time.sleep(run.plan.written_off_s)
    return name


def skip_row(run, random, _):
    market, rental = _running_rental(run, random)
    rental.listings_to_miss = 1
    _await(run, lambda: not rental.listings_to_miss or rental.ended_at)
    return None if rental.listings_to_miss else market.name


def cancel(run, random, step):
    if step == "pending":
        run.cancel(run.add(random, max_price=0.5))  # nothing is that cheap
        return step
    with _trap(run, "hold", "before *.create" if step == Step.LAUNCH else f"step {step}") as order:
        run.cancel(order["job_id"])
    return step


def _harm_at(run, step, how):
    """Has the market do that to the machine of an order that is just beginning the step."""
    while True:
        with _trap(
            run, "hold", "after *.create" if step == Step.LAUNCH else f"step {step}"
        ) as order:
            for rental in run.live(order["provider"]):
                is_unlabelled_twin = rental.label is None and rental.host.id == order["offer_id"]
                if rental.label != order["label"] and not is_unlabelled_twin:
                    continue
                if how != "restart" or rental.state == "running":
                    # A restart keeps the files, and so excuses no lost output.
                    (run.disturbed if how == "restart" else run.harmed).add(rental)
                    getattr(run.sandbox.market(rental.market), how)(rental)
                    return rental


def preempt(run, random, step):
    _harm_at(run, step, "preempt")
    return step


def bid_against(run, random, outcome):
    market, rental = _running_rental(run, random, lambda r: r.rules.bids and r.kind == "spot")
    (run.harmed if outcome == "outbid" else run.disturbed).add(rental)
    share = Decimal("1.2" if outcome == "outbid" else "0.99")
    market.set_price(rental.host, rival=rental.rent * share)
    run.calm.wait(run.plan.job_s / 2)
    market.set_price(rental.host, rival=0)
    return outcome


def _add_to_prices(market, usd):
    with market.lock:
        for host in market.hosts.values():
            if host.price is not None:
                market.set_price(host, host.price + usd)


def raise_prices(run, random, _):
    """A market's on-demand prices pass the limit just after an order was matched there."""
    while True:
        with _trap(run, "hold", f"step {Step.LAUNCH}") as order:
            if order["provider"] in QUOTING and order["kind"] != "spot" and not order["quoted_at"]:
                market, began_at = run.sandbox.market(order["provider"]), time.time()
                _add_to_prices(market, RISE)
                break
    run.calm.wait(run.plan.lease_s)
    _add_to_prices(market, -RISE)
    run.rises.append(Rise(market.name, began_at, time.time(), order["id"]))
    return market.name


def harm(run, random, mishap):
    how, step = mishap
    rental = _harm_at(run, step, how)
    if how == "cut_off":  # a command runs on, and ending its machine does not work at first
        with _failing(run, rental.market, "delete", "500", times=None):
            run.calm.wait(run.plan.lease_s + run.plan.grace_s)
    return f"{how} at {step}"


# Each kind's share of the faults, its function, and the variants that it goes through.
KINDS = {
    "crash": (130, partial(spring, "crash"), ["*"]),
    "kill -9": (10, kill, ["worker", "beat"]),
    "freeze": (8, freeze, ["worker long", "beat long", "worker short", "beat short"]),
    "freeze at": (14, freeze_at, FREEZING_POINTS),
    "restart": (6, restart, ["redis", "postgres"]),
    "drop": (18, partial(spring, "drop"), [f"send {task}" for task in TASKS]),
    "duplicate": (18, partial(spring, "duplicate"), [f"send {task}" for task in TASKS]),
    "429": (24, partial(spoil, "429"), SERVED),
    "500": (24, partial(spoil, "500"), SERVED),
    "lost reply": (24, partial(spoil, "lost"), SERVED),
    "late listing": (10, list_late, MARKETS),
    "late create": (5, create_late, MARKETS),
    "skipped row": (5, skip_row, [None]),
    "cancel": (24, cancel, ["pending", *STEPS]),
    "preempt": (20, preempt, STEPS),
    "rival": (10, bid_against, ["outbid", "close"]),
    "price rise": (14, raise_prices, [None]),
    "host": (12, harm, list(itertools.product(("cut_off", "restart", "vanish"), STEPS[1:]))),
}


def deal(random, plan):
    """The faults in their order, as (kind, strike, variant). Each kind comes at least once."""
    kinds = [k for k in plan.kinds or KINDS if k != "restart" or plan.stack == "production"]
    shares = sum(KINDS[kind][0] for kind in kinds)
    deck = []
    for kind in kinds:
        share, strike, variants = KINDS[kind]
        count = max(round(plan.faults * share / shares), len(variants) if kind == "restart" else 1)
        turns = itertools.cycle(random.sample(variants, len(variants)))
        deck += [(kind, strike, next(turns)) for _ in range(count)]
    random.shuffle(deck)
    for left in range(plan.outages, 0, -1):
        deck.insert(len(deck) * left // (plan.outages + 1), ("outage", take_workers_down, None))
    return deck
