"""Holds what gpusched claims against the sandbox's ledger and the jobs' own journal."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from fnmatch import filter as matching
from itertools import combinations
from pathlib import Path

import gpusched
from benchmarks.faults import scene, strikes
from gpusched.errors import InputError
from gpusched.sandbox.records import Rental
from gpusched.settings import MARKETS

CLOCK_SLACK_S = 0.05  # between the database's clock and the ledger's
_LIFE = ("label", "reason", "created_at", "running_at", "stopped_at", "ended_at")


@dataclass
class Start:
    """One start of a job's command, as the command itself wrote it down."""

    rental: Rental
    home: str
    at: float
    attempt: str
    rank: int
    gpus: set[str]
    exit_code: int | None = None
    exited_at: float | None = None
    cleared_at: float | None = None  # when its order closed, if that was before its machine ended

    @property
    def until(self):
        ends = (self.exited_at, self.cleared_at, self.rental.stopped_at, self.rental.ended_at)
        return min((end for end in ends if end and end > self.at), default=math.inf)


def read_journal(text, rentals_by_home):
    starts = defaultdict(list)
    for line in text.splitlines():
        job_id, what, at, attempt, rank, gpus, home = line.split(" ", 6)
        if what == "start":
            rental = rentals_by_home[home]
            own = map(str, range(rental.host.gpu_count)) if gpus == "all" else gpus.split(",")
            starts[job_id].append(Start(rental, home, float(at), attempt, int(rank), set(own)))
        else:
            start = next(each for each in reversed(starts[job_id]) if each.home == home)
            start.exit_code, start.exited_at = int(what.removeprefix("exit")), float(at)
    return starts


def _last_attempt(starts):
    """The starts on each of its nodes, by rank."""
    last = [each for each in starts if each.attempt == starts[-1].attempt]
    return sorted(last, key=lambda each: each.rank)


def _sets(shown, rentals):
    """The rentals of each try at a job with several nodes, with their job."""
    by_label = {each.label.rpartition("-")[2]: each for each in rentals if each.label}
    found = defaultdict(list)
    for job in (each for each in shown if each["spec"].get("nodes")):
        for order in (each for each in job["orders"] if each["id"] in by_label):
            found[job["id"], order["created_at"]].append(by_label[order["id"]])
    return found


def _billed_alone_s(run, nodes):
    """For how long a node ran on after the first of its set had stopped, while a worker was up."""
    ends = [min(r.stopped_at or math.inf, r.ended_at or math.inf) for r in nodes]
    began, until = min(ends) if len(nodes) > 1 else nodes[0].created_at, max(ends)
    down_s = sum(max(min(b, until) - max(a, began), 0) for a, b in run.outages)
    return until - began - down_s


def judge(run):
    rentals = [each for each in run.sandbox.ledger.rentals() if each not in run.strangers]
    homes = {str(run.sandbox.home(each)): each for each in rentals}
    starts = read_journal(run.journal.read_text(), homes)
    shown = [run.client.show(job_id) for job_id in run.jobs]
    _note_clearings(shown, starts)
    (run.folder / "jobs.json").write_text(json.dumps(shown, indent=1))
    crashable = {point for point in run.traps.seen() if point.startswith(("before", "after"))}
    return {
        "jobs": Counter(job["status"] for job in shown),
        "rentals": Counter(each.market for each in rentals),
        "faults": run.hit,
        "points_crashed": sorted(run.traps.crashed()),
        "points_not_crashed": sorted(crashable - run.traps.crashed()),
        "violations": _violations(run, rentals, shown, starts),
        "outputs_made": sum(
            "outputs" in run.jobs[job["id"]] and any(s.exit_code == 0 for s in starts[job["id"]])
            for job in shown
        ),
        "outputs_lost": sum("outputs lost" in (job["reason"] or "") for job in shown),
        "outputs_lost_with_machine": sum(_lost_with_machine(run, j, starts) for j in shown),
        "starts": sum(map(len, starts.values())),
        "starts_on_used_machines": sum(len(each) - 1 for each in _by_rental(starts).values()),
        "starts_beside_another": len({id(b) for _, b in _overlapping(starts)}),
        "sets_of_nodes": len(sets := _sets(shown, rentals)),
        "sets_bought_in_part": sum(len(each) < 2 for each in sets.values()),
        "longest_alone_s": max((_billed_alone_s(run, each) for each in sets.values()), default=0),
        "deliveries": len(run.delivered),
        "parked": len(run.parked),
        "bought_as_prices_rose": len(_bought_as_prices_rose(run, rentals, shown, starts)),
        "reaped": sum(event["kind"] == "reaped" for job in shown for event in job["events"]),
        "late_rounds": {each.market: _rounds_until_ended(run, each) for each in run.late},
        "costs": _costs(rentals, [order for job in shown for order in job["orders"]]),
    }


def _note_clearings(shown, starts):
    """A stopped command writes no end. One that ran on after its order closed would have."""
    for job in shown:
        for start in (each for each in starts[job["id"]] if each.exited_at is None):
            ends = (
                o["closed_at"] or job["finished_at"]
                for o in job["orders"]
                if o["machine_id"] == start.rental.id
            )
            ends = (datetime.fromisoformat(each).timestamp() for each in ends if each)
            start.cleared_at = min((end for end in ends if end > start.at), default=None)
            if job["status"] == "cancelled" and start in _last_attempt(starts[job["id"]]):
                start.cleared_at = datetime.fromisoformat(job["finished_at"]).timestamp()


def _by_rental(starts):
    found = defaultdict(list)
    for start in sorted((s for each in starts.values() for s in each), key=lambda each: each.at):
        found[start.rental].append(start)
    return found


def _overlapping(starts):
    pairs = (pair for each in _by_rental(starts).values() for pair in combinations(each, 2))
    return [(a, b) for a, b in pairs if b.at < a.until]


def _ended_under_a_job(run, rentals, shown, starts):
    """While a command ran that no fault had harmed, and that nobody had stopped."""
    stopped = {
        j["id"]
        for j in shown
        if any(o["end_reason"] in ("cancelled", "moved") for o in j["orders"])
    }
    hit = run.harmed | run.disturbed
    failed = {each.rental for found in starts.values() for each in found if each.exit_code}
    for nodes in _sets(shown, rentals).values():  # when one node fails, all stop
        hit |= set(nodes) if (hit | failed) & set(nodes) else set()
    return [
        f"{_name(start.rental)} under {job_id}"
        for job_id, each in starts.items()
        for start in each
        if start.exited_at is None
        and start.rental not in hit
        and job_id not in stopped | run.cancelled
    ]


def _name(rental):
    return f"{rental.market} {rental.id} ({rental.label})"


def _violations(run, rentals, shown, starts):
    pairs = [(job, a, b) for job, each in starts.items() for a, b in combinations(each, 2)]
    pairs = [(job, a, b) for job, a, b in pairs if a.attempt != b.attempt or a.rank == b.rank]
    labels = Counter(each.label for each in rentals if each.label)
    used = {start.rental for each in starts.values() for start in each}
    leaked = [_name(r) for r in rentals if _is_leaked(run, r, r in used)]
    leaked += [
        f"{_name(start.rental)} outlived job {job['id']}"
        for job in shown
        for start in starts[job["id"]]
        if job["finished_at"]
        and run.jobs[job["id"]].get("reuse") is False
        and (start.rental.ended_at or 0)
        > datetime.fromisoformat(job["finished_at"]).timestamp() + CLOCK_SLACK_S
    ]
    excused = _bought_as_prices_rose(run, rentals, shown, starts)
    return {
        "leaked rentals": leaked,
        "orders bought twice": [label for label, count in labels.items() if count > 1],
        "replacements bought too early": [
            job
            for job, a, b in pairs
            if a.rental is not b.rental
            and run.jobs[job].get("reuse") is False
            and b.rental.created_at < (a.rental.ended_at or math.inf)
        ],
        "commands on two machines at once": [
            job for job, a, b in pairs if a.rental is not b.rental and b.at < a.until
        ],
        "commands started twice in an order": [
            job for job, a, b in pairs if a.attempt == b.attempt
        ],
        "two jobs on one GPU": [
            _name(a.rental) for a, b in _overlapping(starts) if a.gpus & b.gpus
        ],
        "machines ended under a running job": _ended_under_a_job(run, rentals, shown, starts),
        "partial sets of nodes left billing": [
            job_id
            for (job_id, _), nodes in _sets(shown, rentals).items()
            if _billed_alone_s(run, nodes) > run.plan.longest_alone_s
        ],
        "rates over the limit": [
            _name(each) for each in rentals if _is_over_the_limit(each) and each not in excused
        ],
        "lost jobs": [
            f"{job['id']} is {job['status']}: {job['reason']}"
            for job in shown
            if not _ended_rightly(run, job, starts)
        ],
        "results lost after their upload or parking": [
            job["id"] for job in shown if _lost_kept_results(run, job, starts[job["id"]])
        ],
        "false successes": [
            job["id"]
            for job in shown
            if job["status"] == "completed" and not _truly_succeeded(run, job, starts)
        ],
        "strangers' machines ended": [_name(each) for each in run.strangers if each.ended_at],
        "exceptions that escaped our code": _escaped_exceptions(run.folder),
        "named fault points never reached": [
            point for point in strikes.NAMED_POINTS if not matching(run.traps.seen(), point)
        ],
    }


def _is_leaked(run, rental, was_used):
    """A machine that had to end itself was leaked too, unless it had delivered or was alone."""
    if rental.reason not in ("self", "timer"):
        return not rental.ended_at
    catching_up_s = run.plan.written_off_s
    was_alone = any(began < rental.ended_at < ended + catching_up_s for began, ended in run.outages)
    return not (was_alone or (run.plan.bucket and was_used and rental.reason == "self"))


def _lost_kept_results(run, job, starts):
    delivered = {order["machine_id"] for order in job["orders"] if order["id"] in run.delivered}
    kept = [
        each
        for each in starts
        if each.exit_code == 0
        and (each.rental.id in delivered or each.rental in run.parked - run.harmed)
    ]
    if job["spec"].get("nodes"):  # one node's results are of no use without the other's
        good = Counter(s.attempt for s in starts if s.exit_code == 0 and s.rental not in run.harmed)
        kept = [each for each in kept if good[each.attempt] == 2]
    is_used = job["status"] == "completed" and all(each in _last_attempt(starts) for each in kept)
    return bool(kept) and not is_used and job["id"] not in run.cancelled


def _is_over_the_limit(rental):
    return round(rental.peak_usd_per_hour, 6) > scene.MAX_PRICE


def _bought_as_prices_rose(run, rentals, shown, starts):
    """Over the limit by a rise that may have come between quote and create, and never used."""
    orders = {(o["provider"], o["machine_id"]): o for job in shown for o in job["orders"]}
    used = {start.rental for each in starts.values() for start in each}
    held_for_a_rise = {rise.order_id for rise in run.rises}

    def may_have_been_quoted_before(rental):
        order = orders.get((rental.market, rental.id))
        if order is None or order["id"] in held_for_a_rise:
            return False
        matched_at = datetime.fromisoformat(order["created_at"]).timestamp()
        return any(
            rise.market == rental.market
            and rise.began_at < rental.created_at < rise.ended_at
            and matched_at < rise.began_at + CLOCK_SLACK_S
            for rise in run.rises
        )

    dear = filter(_is_over_the_limit, rentals)
    return [each for each in dear if each not in used and may_have_been_quoted_before(each)]


def _escaped_exceptions(folder):
    """Celery logs tracebacks of its own whenever Redis goes away, and those do not count."""
    logs = "".join(path.read_text(errors="replace") for path in folder.glob("*.log"))
    ours = f'\n  File "{Path(gpusched.__file__).parent}/'
    records = re.split(r"(?m)^(?=\d{4}-\d\d-\d\d )", logs)
    return [record.partition("\n")[0] for record in records if ours in record]


def _ended_rightly(run, job, starts):
    if job["status"] == "failed":
        failed = any(start.exit_code for start in _last_attempt(starts[job["id"]]))
        return failed or _lost_with_machine(run, job, starts)
    asked = job["id"] in run.cancelled
    return job["status"] == "completed" or (job["status"] == "cancelled" and asked)


def _lost_with_machine(run, job, starts):
    """The machine was taken between the exit and the fetch; such a job fails, and says so."""
    return (
        job["status"] == "failed"
        and re.match(r"(node \d: )?outputs lost", job["reason"]) is not None
        and any(
            s.exit_code == 0 and s.rental in run.harmed for s in _last_attempt(starts[job["id"]])
        )
    )


def _truly_succeeded(run, job, starts):
    last = _last_attempt(starts[job["id"]])
    if [each.exit_code for each in last] != [0] * run.jobs[job["id"]].get("nodes", 1):
        return False
    if "outputs" not in run.jobs[job["id"]]:
        return True
    folder = run.folder / "fetched" / job["id"]
    try:
        run.client.fetch(job["id"], folder)
        results = [folder / "result", folder / "node-1/result"][: len(last)]
        return [path.read_text() for path in results] == [f"{job['id']} {s.home}\n" for s in last]
    except (InputError, FileNotFoundError):
        return False


def _rounds_until_ended(run, rental):
    """Reconcile lists each market once a round, and in the drill nothing else does."""
    if rental.ended_at is None:
        return math.inf
    listings = run.sandbox.ledger.calls(rental.market, "list")
    return sum(
        rental.created_at < call.at < rental.ended_at
        and call.status == 200
        and "return_completed" not in call.query  # Clore's way to ask after one order
        for call in listings
    )


def _costs(rentals, orders):
    costs = {}
    for market in MARKETS:
        bills = {each: each.bill() for each in rentals if each.market == market}
        mine = [order for order in orders if order["provider"] == market]
        errors = Counter({each.id: -float(bill.total) for each, bill in bills.items()})
        for order in mine:
            errors[order["machine_id"]] += order["cost_usd"]
        costs[market] = {
            "booked": sum(order["cost_usd"] for order in mine),
            "billed": float(sum(bill.total for bill in bills.values())),
            "booked_fees": sum(order["fees_usd"] for order in mine),
            "billed_fees": float(sum(bill.creation_fee for bill in bills.values())),
            "unsigned_error": sum(map(abs, errors.values())),
            "worst": [
                {"machine_id": each.id, "error": errors[each.id]}
                | {name: getattr(each, name) for name in _LIFE}
                for each in sorted(bills, key=lambda rental: -abs(errors[rental.id]))[:5]
            ],
        }
    return costs
