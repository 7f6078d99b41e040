"""One stack's run: the storm of jobs and faults, the calm after it, and a drill in that calm."""

import os
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random

import psutil
from sqlalchemy import delete

from benchmarks.faults import halting, scene, strikes, verdict
from benchmarks.faults.crew import Crew
from benchmarks.faults.traps import Traps
from gpusched.errors import ServiceError
from gpusched.sandbox import Sandbox
from gpusched.services import submit_local
from gpusched.settings import MARKETS
from gpusched.store import instances, jobs
from gpusched.store.models import Duty
from tests.support import servers
from tests.support.gateway import Gateway
from tests.support.s3 import Place, Seaweed
from tests.support.stack import Stack, isolated_environment
from tests.support.waiting import until

STALLED_S = 90  # with no job ending for so long, the rest count as lost
FAULTS_END_AT = 0.85  # of the jobs' progress, so that the last faults still find work to hit


def isolate():
    """Drop the user's keys and settings from this process."""
    environment = isolated_environment()
    os.environ.clear()
    os.environ.update(environment)


def run_campaign(plan, folder):
    isolate()
    halting.install()
    began = time.monotonic()
    with ExitStack() as parts:
        run = Run(plan, folder, parts)
        run.storm()
        run.settle()
        run.drill_late_rentals()
        run.settle()
        took = {"wall_s": round(time.monotonic() - began), "cpu_s": round(_cpu_s())}
        return verdict.judge(run) | took


def _cpu_s():
    """Of this process and those below it. Detached ones, such as the runners, are left out."""
    total, this = 0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _patiently(call):
    """As a user would while the database restarts."""
    while True:
        with suppress(ServiceError):
            return call()
        time.sleep(0.2)


class Run:
    def __init__(self, plan, folder, parts):
        self.plan, self.folder, self.journal = plan, folder, folder / "journal"
        self.random = Random(f"{plan.seed} {plan.stack}")
        self.sandbox = parts.enter_context(Sandbox(folder / "markets"))
        self.strangers = scene.stock(self.sandbox, plan)
        settings, self.servers = plan.settings(), {}
        if plan.stack == "production":
            redis = self.servers["redis"] = parts.enter_context(servers.Redis())
            postgres = self.servers["postgres"] = parts.enter_context(servers.Postgres())
            settings |= {"broker_url": redis.url, "database_url": postgres.new_database()}
        self.outages, self.parked, self.delivered = [], set(), set()
        env = self.sandbox.env() | (self._open_bucket(parts) if plan.bucket else {})
        stack = parts.enter_context(Stack(folder, env, **settings))
        self.client = stack.client
        self.traps = Traps(folder / "traps")
        self.journal.touch()
        self.crew = parts.enter_context(Crew(stack.env, folder, plan.broken_guard))
        self.calm, self.restarting = threading.Event(), threading.Lock()
        self.jobs, self.cancelled, self.harmed, self.late = {}, set(), set(), []
        self.disturbed = set()  # machines that were restarted, or bid against
        self.hit, self.rises = defaultdict(Counter), []

    def _open_bucket(self, parts):
        server = parts.enter_context(Seaweed())
        place = Place(server, parts.enter_context(Gateway(server.port)))

        def note_delivery(_, data):
            if found := re.match(rb"PUT \S+-(\w+)/result\?", data):
                self.delivered.add(found[1].decode())  # the order's id

        place.gateway.refuse = note_delivery
        os.environ.update(place.env)
        return place.env | {"GPUSCHED_STORAGE_URL": place.url}

    def live(self, market=None):
        return [each for each in self.sandbox.ledger.live(market) if each not in self.strangers]

    def add(self, random, market=None, like=None, **changes):
        fields = like or scene.job(random, self.plan, self.journal, market) | changes
        # The same id every time, since a commit may have worked though its answer was lost.
        caller = self.client._backend.local("the campaign")
        submission = submit_local.prepare(caller, None, fields)
        _patiently(lambda: submit_local.send(caller, submission, advise=False))
        self.jobs[submission.id] = fields
        return submission.id

    def cancel(self, job_id):
        self.cancelled.add(job_id)
        _patiently(lambda: self.client.cancel(job_id))

    def _read(self, query):
        def read():
            with self.client._runtime.db.read() as session:
                return query(session)

        return _patiently(read)

    def storm(self):
        plan, deck = self.plan, strikes.deal(self.random, self.plan)
        seeds = [self.random.random() for _ in deck]
        struck, added, ended, moved_at = [], 0, 0, time.monotonic()
        with ThreadPoolExecutor(len(deck)) as threads:
            try:
                while time.monotonic() - moved_at < STALLED_S + plan.outage_s * bool(plan.outages):
                    counts = self._read(jobs.counts)
                    unfinished = counts["pending"] + counts["running"]
                    if (ended_now := sum(counts.values()) - unfinished) > ended:
                        ended, moved_at = ended_now, time.monotonic()
                    if added == plan.jobs and not unfinished:
                        break
                    if added < plan.jobs and unfinished < plan.at_once:
                        fields = self.jobs[self.add(self.random)]
                        added += 1
                        if "max_price_per_gpu" in fields and added < plan.jobs:
                            self.add(self.random, like=fields)  # so that there is one to share with
                            added += 1
                        if added % 100 < 1 + ("max_price_per_gpu" in fields):
                            print(f"{plan.stack}: {added} jobs added", file=sys.stderr)
                            _patiently(self._make_chores_due)
                    progress = (added + ended) / (2 * plan.jobs) / FAULTS_END_AT
                    for _ in range(2):
                        if (index := len(struck)) < min(progress, 1) * len(deck):
                            struck.append(threads.submit(self._strike, *deck[index], seeds[index]))
                    time.sleep(0.1)
            finally:
                self.calm.set()
        for each in struck:
            each.result()

    def _make_chores_due(self):
        """Hourly and daily ones would else run once, too seldom for a crash to meet them."""
        with self.client._runtime.db.write() as session:
            session.execute(delete(Duty).where(Duty.name.in_(["roll up", "repack"])))

    def _strike(self, kind, strike, variant, seed):
        with suppress(strikes.Over):
            if where := strike(self, Random(seed), variant):
                self.hit[kind][where] += 1

    def settle(self):
        """Give the workers their chance. Whatever is left then is for the verdict to find."""
        with suppress(AssertionError):
            until(
                lambda: not self.live() and not self._read(instances.providers_in_use),
                STALLED_S / 3,
            )

    def drill_late_rentals(self):
        """On each market a create takes effect only after its job was cancelled and has ended."""
        held = [self.sandbox.market(name).fail("create", "hold") for name in MARKETS]
        drilled = [
            self.add(self.random, name, kind="on-demand", reuse=False, keep_warm=0)
            for name in MARKETS
        ]
        ledger = self.sandbox.ledger
        with suppress(AssertionError):
            until(lambda: all(fault.hits for fault in held), STALLED_S / 3)
            for job_id in drilled:
                self.cancel(job_id)
            until(lambda: not self._read(instances.providers_in_use), STALLED_S / 3)
        before = len(ledger.rentals())
        for fault in held:
            fault.clear()
        with suppress(AssertionError):
            until(lambda: len(ledger.rentals()) >= before + len(held), STALLED_S / 9)
        self.late = ledger.rentals()[before:]
