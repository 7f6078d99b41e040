"""A state machine over the lifecycle. For a longer search: python -m tests.faults.machine."""

import argparse
import logging
import sys
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from benchmarks.faults.campaign import isolate
from benchmarks.faults.guards import GUARDS, break_guard
from gpusched.lifecycle import control
from gpusched.scheduler.submit_context import SubmitContext
from gpusched.services import submit
from gpusched.spec import parse_job
from gpusched.store import jobs
from gpusched.store.models import Job
from gpusched.store.states import Step
from tests.faults.model import DEAR, MAX_PRICE, PRICE
from tests.faults.promises import Promises
from tests.faults.world import GRACE_S, POLL_S, Message, Trap

ENDLESS_S = 10**6
CAP = 0.6  # a minute's rent
CALLS = (
    *(f"provider.{name}" for name in ("create", "terminate", "quote", "machines", "machine")),
    *(f"host.{name}" for name in ("start", "stage", "poll", "pull_outputs", "survey", "vacate")),
)
COMMITS = (
    *(
        "launch._buy",
        "staging.stage_and_start",
        "results.keep_outputs",
        "results.keep_checkpoint",
    ),
    "cleaning._leave",
    *("teardown._tear_down", "teardown._close", "sync.compare", "reservations.renew"),
    *(f"engine.apply_transition({step})" for step in Step),
    *(f"engine.run_step({step})" for step in Step),
)
AROUND_CALLS = [f"{side} {call}" for call in CALLS for side in ("before", "after")]
# SQLite has one writer, so a task frozen inside a transaction would only stop all the others.
BETWEEN_COMMITS = [f"{side} commit {site}" for site in COMMITS for side in ("begin", "after")]
AROUND_COMMITS = [
    f"{side} commit {site}"
    for site in (*COMMITS, "match._apply")
    for side in ("begin", "before", "after")
]
AT_THE_TILL = [
    *(("freeze", point) for point in ("begin commit launch._buy", "before provider.create")),
    *((action, "after provider.create") for action in ("fail", "crash", "freeze")),
    *(("fail", f"{side} provider.terminate") for side in ("before", "after")),
]

markets = st.sampled_from(["runpod", "clore"])
picks = st.integers(0, 5)
freezes = st.sampled_from([60, 15, 5])


def _pick(items, index):
    return items[index % len(items)]


class Lifecycle(RuleBasedStateMachine):
    promises = None

    @initialize(
        daily_budget=st.sampled_from([None, None, 2]),
        opening=st.tuples(markets, st.sampled_from(AT_THE_TILL)),
    )
    def begin(self, daily_budget=None, opening=None):
        self.promises = Promises(daily_budget)
        self.world = self.promises.world
        self.world.work(0.1)
        if opening:
            self.strike_at_the_till(*opening)

    def _unfinished(self):
        return [job.id for job in self.promises.rows(Job) if job.status not in jobs.ENDED]

    def _boxes(self):
        return [box for box in self.promises.ours() if not box.ended_at]

    def _submit(self, market, command, **fields):
        placement = {"probe_transfer_mb": 0, "image_size_gb": 0}
        fields |= {"command": command, "max_price": MAX_PRICE, "providers": [market]}
        submission = submit.Submission(
            parse_job({**fields, "placement": placement}), SubmitContext()
        )
        submit.submit(self.world.runtime, submission)
        return submission.id

    # Users

    @rule(market=markets, seconds=st.sampled_from([1, 25]), code=st.sampled_from([0, 0, 3]))
    def add(self, market, seconds=1, code=0):
        saving = {"checkpoint": "saved", "checkpoint_every": 1} if seconds > 1 else {}
        ample = {} if code else {"max_cost": 1000}  # which must never be what stops it
        fields = {"outputs": ["result"], "retries": code // 3, **saving, **ample}
        self._submit(market, f"{seconds} {code}", **fields)

    @rule(market=markets, seconds=st.sampled_from([1, 25]), keep_warm=st.sampled_from([0, 15]))
    def add_packed(self, market, seconds=1, keep_warm=0):
        """Three jobs for machines with two GPUs."""
        saving = {"checkpoint": "saved", "checkpoint_every": 1} if seconds > 1 else {}
        sharing = {"max_price_per_gpu": MAX_PRICE, "keep_warm": keep_warm, "max_running": 2}
        self._submit(
            market,
            f"{seconds} 0 {{run}}",
            sweep={"run": [1, 2, 3]},
            outputs=["result"],
            **sharing,
            **saving,
        )

    @rule(market=markets)
    def add_keeping_warm(self, market):
        self._submit(market, "1 0", keep_warm=30)

    @precondition(lambda self: self._boxes())
    @rule(index=picks)
    def end_a_machine(self, index):
        label = _pick(self._boxes(), index).label
        control.end_machine(self.world.runtime, label.rpartition("-")[2])

    @precondition(lambda self: len(self.promises.caps) < 2)
    @rule(market=markets, as_group=st.booleans())
    def add_endless_with_a_budget(self, market, as_group):
        sweep = {"sweep": {"run": [1, 2]}, "group_max_cost": CAP} if as_group else {}
        command = f"{ENDLESS_S} 0 {{run}}" if as_group else f"{ENDLESS_S} 0"
        self.promises.caps[self._submit(market, command, **sweep or {"max_cost": CAP})] = CAP

    @precondition(lambda self: self._unfinished())
    @rule(index=picks, force=st.booleans())
    def cancel(self, index, force):
        job_id = _pick(self._unfinished(), index)
        self.promises.cancelled.add(job_id)
        control.cancel(self.world.runtime, job_id, force=force)

    # Messages and time

    @precondition(lambda self: self.world.messages)
    @rule(index=picks, fate=st.sampled_from(["deliver", "duplicate", "drop"]))
    def meddle_with_a_message(self, index, fate):
        """Out of its order, and perhaps before it is due."""
        message = _pick(self.world.messages, index)
        if fate == "drop":
            self.world.messages.remove(message)
            self.promises.on_setback(0)
            return
        if fate == "duplicate":
            self.world.messages.append(Message(message.due_at, message.task, message.ids))
        self.world.deliver(message)

    @rule(seconds=st.sampled_from([0.1, 1, 12]), extra_tick=st.booleans())
    def tick_and_work(self, seconds, extra_tick):
        if extra_tick:
            self.world.tick()
        self.world.work(seconds)

    @rule(seconds=st.sampled_from([12, 100]), broker_forgets=st.booleans())
    def advance_with_no_worker(self, seconds, broker_forgets):
        self.promises.on_setback(seconds)
        self.world.clock.at += seconds
        if broker_forgets:
            self.world.messages.clear()

    # Faults inside a task

    def strike(self, market, trap):
        """Brings a job along to walk into the trap, and stops the moment that it has."""
        times = trap.times
        self.world.traps.append(trap)
        is_for_reuse = any(word in trap.point for word in ("survey", "vacate", "cleaning"))
        if len(self._unfinished()) < 4 and is_for_reuse:
            self.add_packed(market)
        elif len(self._unfinished()) < 4:
            self.add(market, 25 if "checkpoint" in trap.point else 1)
        self.world.work(1.5 * POLL_S, until=lambda: trap.times < times)

    @rule(market=markets, point=st.sampled_from(AROUND_CALLS + AROUND_COMMITS))
    def crash(self, market, point):
        self.strike(market, Trap(point, "crash"))

    @rule(market=markets, point=st.sampled_from(AROUND_CALLS + BETWEEN_COMMITS), seconds=freezes)
    def freeze(self, market, point, seconds):
        self.strike(market, Trap(point, "freeze", seconds))

    @rule(market=markets, point=st.sampled_from(AROUND_COMMITS))
    def fail_a_commit(self, market, point):
        self.strike(market, Trap(point, "fail"))

    @rule(market=markets, point=st.sampled_from(AROUND_CALLS), times=st.sampled_from([1, 3]))
    def fail_a_call(self, market, point, times):
        """Before the call it is a 500; after it, a lost reply."""
        self.strike(market, Trap(point, "fail", times=times))

    @rule(market=markets, call=st.sampled_from([c for c in CALLS if c.startswith("provider")]))
    def rate_limit(self, market, call):
        self.strike(market, Trap(f"before {call}", "refuse"))

    @rule(market=markets, fault=st.sampled_from(AT_THE_TILL))
    def strike_at_the_till(self, market, fault):
        """The points where money moves deserve more than their even share."""
        action, point = fault
        self.strike(market, Trap(point, action, 60 if action == "freeze" else 0))

    # Markets and machines

    @rule(market=markets, seconds=st.sampled_from([GRACE_S / 2, 60]), reply_lost=st.booleans())
    def list_late(self, market, seconds, reply_lost):
        self.world.markets[market].next_lag_s = seconds
        self.promises.on_setback(seconds)
        if reply_lost:
            self.strike(market, Trap("after provider.create", "fail"))

    @rule(market=markets, offer=st.sampled_from("12"), price=st.sampled_from([DEAR, PRICE]))
    def reprice(self, market, offer, price):
        self.world.markets[market].prices[offer] = price

    @precondition(lambda self: self._boxes())
    @rule(index=picks, how=st.sampled_from(["preempt", "vanish", "cut off"]))
    def harm(self, index, how):
        box = _pick(self._boxes(), index)
        self.promises.harmed.add(box)
        if how == "cut off":
            box.reachable = False
            self.promises.on_setback(self.world.runtime.settings.last_fetch)
        else:
            box.halt(self.world.clock(), for_good=how == "vanish")

    @precondition(lambda self: any(box.commands for box in self._boxes()))
    @rule(index=picks, code=st.sampled_from([0, 1]))
    def exit_now(self, index, code):
        commands = [each for box in self._boxes() for each in box.commands.values()]
        _pick(commands, index).end(self.world.clock(), code)

    @invariant()
    def promises_hold(self):
        self.promises.on_pause()

    def check_quiescence(self):
        """With no more faults, everything ends."""
        self.world.traps.clear()
        for box in self._boxes():
            box.reachable = True
        for _ in range(50):
            if self.promises.is_quiet():
                break
            self.world.work(POLL_S)
            if self.promises.daily_budget and not self._boxes() and not self.world.frozen:
                self.world.clock.at += 86400
        self.promises.check_the_end()

    def teardown(self):
        if self.promises:
            try:
                if sys.exception() is None:
                    self.check_quiescence()
            finally:
                self.world.close()


@contextmanager
def lifecycle():
    machine = Lifecycle()
    machine.begin()
    try:
        yield machine
    finally:
        machine.teardown()


def require_named_points():
    """Points are known by their function's name, so a rename would disarm their faults."""
    with lifecycle() as machine:
        machine.add("runpod", 25)
        machine.add_packed("runpod")
        machine.world.traps.append(Trap("before provider.terminate", "fail"))  # a second teardown
        machine.world.work(12 * POLL_S, until=machine.promises.is_quiet)
    named = {*AROUND_CALLS, *AROUND_COMMITS, *(point for _, point in AT_THE_TILL)}
    missed = sorted(named - machine.world.reached)
    assert not missed, f"named fault points never reached: {missed}"


def search(examples, *, shrink=False):
    require_named_points()
    chosen = settings(
        max_examples=examples,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Lifecycle, settings=chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=300)
    parser.add_argument("--break", dest="guard", choices=GUARDS, help="disable a guard first")
    parser.add_argument("--shrink", action="store_true", help="reduce a failure, which is slow")
    options = parser.parse_args()
    isolate()
    logging.disable(logging.WARNING)
    if options.guard:
        break_guard(options.guard)
    search(options.examples, shrink=options.shrink)
    print(f"The promises held in {options.examples} examples.")
