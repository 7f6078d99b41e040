"""What must never happen, judged by the model's markets and machines."""

from sqlalchemy import select

from gpusched.billing import metering, shares
from gpusched.billing.budgets import day_key
from gpusched.store import jobs
from gpusched.store import orders as stored
from gpusched.store.models import Allocation, Budget, Charge, Instance, Job
from tests.faults.model import MAX_PRICE, PRICE, outputs_of
from tests.faults.world import GRACE_S, LEASE_S, NOON, POLL_S, World
from tests.support.orders import ORDER_ROWS

MIDNIGHT = NOON + 43200
METERED = (
    *("offer", "held_from", "held_until", "rent_from", "rent_until", "bytes_in", "bytes_out"),
    *("rent_usd_per_hour", "disk_usd_per_hour", "earlier_rent_usd"),
)
STRANGER = "gs-stranger-1"


class Promises:
    """Checked after every task, and at the moment that a machine is made or a command starts."""

    def __init__(self, daily_budget, **settings):
        self.world = World(
            self, daily_budget_usd=daily_budget, max_losses=50, reserve_ahead=60, **settings
        )
        self.daily_budget, self.caps = daily_budget, {}  # by job or group
        self.cancelled, self.harmed = set(), set()
        self.setbacks_s, self.broken = 0, []
        self._known_orders = set()
        self.strangers = [m.rent(STRANGER, "dear", "theirs") for m in self.world.markets.values()]

    def rows(self, table):
        with self.world.db.read() as session:
            return session.connection().execute(select(table)).all()

    def orders(self):
        with self.world.db.read() as session:
            return session.execute(ORDER_ROWS).all()

    def ours(self):
        return [box for box in self.world.boxes.values() if box.label != STRANGER]

    def commands(self, job_id):
        found = [(b, c) for b in self.ours() for c in b.commands.values() if c.job_id == job_id]
        return sorted(found, key=lambda pair: pair[1].began)

    def _require(self, condition, otherwise):
        # Not raised here, where the lifecycle would catch it.
        if not condition:
            self.broken.append(otherwise)

    def on_setback(self, seconds):
        """Each fault may hold a teardown up: for its own length, and until another takes over."""
        self.setbacks_s += seconds + LEASE_S + GRACE_S + 2 * POLL_S

    def on_create(self, market, box):
        on_it = [each for each in self.orders() if each.label == box.label]
        order = on_it[0] if on_it else None
        self._require(order and order.create_sent_at, "1: a rental has no record")
        self._require(sum(b.label == box.label for b in self.ours()) == 1, "1: bought twice")
        for job_id in {each.job_id for each in on_it if each.live}:
            self._require(self._is_cleared_away(job_id), "2: replaced before the old one was gone")
        # No market lets a buyer rule out a rise between the quote and the create.
        was_quoted = order and market.fairly_quoted_at.get(box.offer_id, 0) > order.created_at
        self._require(box.rate <= MAX_PRICE or was_quoted, "4: bought over the limit")

    def _is_cleared_away(self, job_id):
        return all(box.ended_at or each.label in box.vacated for box, each in self.commands(job_id))

    def on_terminate(self, box):
        running = {label for label, c in box.commands.items() if not c.outcome(self.world.clock())}
        wanted = [
            o for o in self.orders() if o.folder in running and not (o.end_reason or o.stop_reason)
        ]
        self._require(not wanted, "a machine was ended under a running job")

    def on_start(self, box, command):
        for other in box.commands.values():
            is_gone = other.outcome(self.world.clock()) and other.label in box.vacated
            self._require(is_gone or not other.gpus & command.gpus, "2: two jobs on one GPU")
        others = [each for _, each in self.commands(command.job_id)]
        now = self.world.clock()
        self._require(all(each.outcome(now) for each in others), "2: runs on two machines")
        self._require(all(each.label != command.label for each in others), "2: started twice")
        self._require(box.rate <= MAX_PRICE, "4: started on a machine over the limit")
        self._require(box.label != STRANGER, "3: started on a stranger's machine")

    def on_pause(self):
        assert not self.broken, self.broken
        orders, boxes = self.orders(), self.world.boxes
        live = [order.job_id for order in orders if order.live]
        assert len(live) == len(set(live)), "2: two live orders"
        for order in orders:
            if order.closed_at and order.held_from:
                assert boxes[order.machine_id].ended_at, "3: closed while its machine lives"
        assert not any(box.ended_at for box in self.strangers), "3: ended a stranger's machine"
        for job in self.rows(Job):
            assert (job.status == "running") == (job.id in live), "a job and its order disagree"
            if job.status == "completed":
                self._check_success(job)
        self._check_budgets(orders)
        self._check_shares(orders)
        self._check_running_totals(orders)

    def _check_success(self, job):
        box, command = (self.commands(job.id) or [(None, None)])[-1]
        assert command and command.outcome(job.finished_at) == (0, None), "5: no exit code 0"
        if "outputs" in job.spec:
            assert job.outputs == outputs_of(box, job.id), "5: completed without its outputs"

    def _check_budgets(self, orders):
        now = self.world.clock()
        budgets = [
            (cap, [order for order in orders if owner in (order.job_id, order.group_id)])
            for owner, cap in self.caps.items()
        ]
        if self.daily_budget is not None and now < MIDNIGHT:
            budgets.append((self.daily_budget, orders))
        for cap, within in budgets:
            if any(order.order_id not in self._known_orders for order in within):
                committed = sum(
                    self.booked(o) if o.closed_at or o.left_at else o.committed_usd for o in within
                )
                assert float(committed) <= cap + 1e-5, "4: an order was made without the money"
            labels = {order.label for order in within}
            boxes = [box for box in self.ours() if box.label in labels]
            at_once = min(len(boxes), self.world.runtime.settings.max_concurrent_jobs)
            overshoot = at_once * (POLL_S + self.setbacks_s) * float(PRICE) / 3600
            others = [o for o in orders if o.label in labels and o not in within]
            # What the machines' other jobs pay is checked against those jobs' own budgets.
            theirs = float(sum(self._cost(each, now) for each in others))
            assert sum(box.billed(now) for box in boxes) - theirs <= cap + overshoot, "4: overspent"
        self._known_orders = {order.order_id for order in orders}

    def _cost(self, order, now):
        with self.world.db.read() as session:
            (found,) = stored.find(session, stored.ORDERS.where(Allocation.id == order.order_id))
            return shares.cost(found, now).total

    def _check_shares(self, orders):
        for last in orders:
            if last.closed_at and last.split and not last.left_at:
                metered = metering.cost(Instance(**{c: getattr(last, c) for c in METERED}), 0)
                paid = sum(self.booked(each) for each in orders if each.label == last.label)
                assert paid == metered.total, "the shares do not add up to the machine's cost"

    def booked(self, order):
        return sum(
            charge.usd for charge in self.rows(Charge) if charge.attempt_id == order.order_id
        )

    def _check_running_totals(self, orders):
        for total in self.rows(Budget):
            if total.scope == "day":  # for a day that is over, nothing is kept up to date
                if total.key != day_key(NOON)[1] or self.world.clock() >= MIDNIGHT:
                    continue
                within = orders
            else:
                within = [each for each in orders if total.key in (each.job_id, each.group_id)]
            summed = sum(order.committed_usd for order in within)
            assert total.committed_usd == summed, f"4: the running total of a {total.scope} is off"

    def is_quiet(self):
        with self.world.db.read() as session:
            busy = jobs.anything_to_do(session)
        return not busy and not self.world.frozen and all(box.ended_at for box in self.ours())

    def check_the_end(self):
        assert all(box.ended_at for box in self.ours()), "3: a machine leaked"
        assert all(order.closed_at for order in self.orders()), "an order never closed"
        for job in self.rows(Job):
            assert self._ended_rightly(job), f"lost job: {job.status}, {job.reason}"

    def _ended_rightly(self, job):
        if job.status != "failed":
            asked = job.status == "cancelled" and job.id in self.cancelled
            return asked or job.status == "completed"
        if "max_cost" in job.reason or "budget" in job.reason:
            return job.id in self.caps or job.group_id in self.caps
        box, command = (self.commands(job.id) or [(None, None)])[-1]
        if job.reason.startswith("outputs lost"):
            return box in self.harmed
        return command and command.code == job.exit_code != 0
