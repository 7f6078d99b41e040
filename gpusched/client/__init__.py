"""The Python API. Every method returns the plain data that its command prints with `--json`."""

import json
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from gpusched import supervisor
from gpusched.client import batches, submitting
from gpusched.client.submitting import JobFile
from gpusched.errors import InputError, ServiceError
from gpusched.lifecycle import control
from gpusched.lifecycle.engine import open_host
from gpusched.periodic import emergency, heartbeat
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.services import costs, doctor, offers, results, submit, views
from gpusched.services.views import View
from gpusched.settings import Settings, load_settings, worker_environment
from gpusched.slips import warn_of_slips
from gpusched.spec import parse_job
from gpusched.spec.units import named_duration
from gpusched.store import Session, events, jobs, orders, prices, schema
from gpusched.store.models import Alert

__all__ = ["Client"]

log = logging.getLogger(__name__)

_STATUSES = ("pending", "running", *jobs.ENDED)
_EVENT_SETTLES_S = 30  # an event with a lower id may be committed this much later


class Client:
    """Settings come from the environment; keyword arguments, such as `home`, override them.

    An id is a job's or a group's, or a unique prefix of one.
    """

    def __init__(self, **settings: Any) -> None:
        if unknown := sorted(settings.keys() - Settings.model_fields.keys()):
            raise InputError(f"{unknown[0]}: unknown setting; see docs/settings.md")
        self._overrides = settings
        self._unchecked = Runtime(load_settings(**settings))
        warn_of_slips()
        self._warned_of: int | None = None

    @cached_property
    def _runtime(self) -> Runtime:
        with submitting.writing_in(self._unchecked.settings.home):
            self._unchecked.require_schema()
        return self._unchecked

    def _resolve(self, prefix: str) -> str:
        with self._runtime.db.read() as session:
            return submit.resolve(session, prefix)

    def _job(self, prefix: str) -> str:
        target = self._resolve(prefix)
        with self._runtime.db.read() as session:
            if jobs.groups(session, [target]):
                raise InputError(f"{target} is a group; name one of its jobs")
        return target

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return submitting.fingerprints(self._unchecked.settings)

    def _warn_of_other_settings(self) -> None:
        """Not restarted: this caller may lack the key that ends their rentals."""
        running = supervisor.embedded_in(self._unchecked.settings.home)
        if running is None or running.pid == self._warned_of:
            return
        self._warned_of = running.pid
        different = running.fingerprints.items() ^ self._fingerprints.items()
        if names := sorted({name for name, _ in different}):
            log.warning(
                "WARNING: the embedded workers were started with other values of %s, and yours do "
                "not apply. End them with `kill %s`; `run` or `start` then carries on with yours",
                ", ".join(names),
                running.pid,
            )

    def _submit(self, submission: submit.Submission, *, advise: bool = True) -> View:
        """Without `advise` for a job whose fields the user did not write."""
        submitting.require_shared_stores(self._unchecked.settings)
        with submitting.writing_in(self._unchecked.settings.home):
            self._runtime.celery  # noqa: B018  (refuses a bad URL now, not once the job is stored)
            self._warn_of_other_settings()
        return submitting.submit_and_warn(self._runtime, submission, advise=advise)

    def _submission(self, file: JobFile, fields: dict[str, Any]) -> submit.Submission:
        spec, folder = submitting.read_spec(file, fields)
        return submit.Submission(spec, submitting.origin_of(self._unchecked, spec, folder))

    def add(self, file: JobFile = None, /, **fields: Any) -> View:
        """Queue a job or a sweep. `id` in the result is the job's, or the sweep's group's.

        Its `warnings` are logged too.
        """
        return self._submit(self._submission(file, fields))

    def queue(
        self,
        commands: Sequence[str],
        /,
        *,
        available_gpus: Sequence[str | int] | None = None,
        save_dir: str | os.PathLike[str] = "log",
        resume: bool = False,
        **fields: Any,
    ) -> View:
        """Queue commands for slots of this machine, or with `resume` find the same call again."""
        if isinstance(commands, str) or isinstance(available_gpus, str):
            raise InputError("commands and available_gpus: give lists, not one string")
        slots = [str(slot) for slot in available_gpus] if available_gpus else None
        folder = Path(save_dir).absolute()
        if not resume:
            return self._submit(batches.batch(self._runtime, commands, slots, folder, fields))
        with self._runtime.db.read() as session:
            group = jobs.latest_batch(session, batches.batch_key(commands, slots, folder, fields))
            members = jobs.members(session, [group.id]) if group else []
        if group is None or not members:
            raise InputError("resume: no batch has these commands, slots, fields and folders")
        return {"id": group.id, "jobs": [{"id": job.id, "name": job.name} for job in members]}

    def status(
        self, *ids: str, statuses: Sequence[str] = (), limit: int | None = 1000, offset: int = 0
    ) -> View:
        """The newest `limit` jobs, oldest first, with counts over all and notes on providers."""
        if unknown := [each for each in statuses if each not in _STATUSES]:
            raise InputError(f"status: choose from {', '.join(_STATUSES)}, not {unknown[0]!r}")
        targets = [self._resolve(each) for each in ids] or None
        with self._runtime.db.read() as session:
            return views.status(self._runtime, session, targets, statuses, limit, offset)

    def show(self, id: str) -> View:
        target = self._resolve(id)
        with self._runtime.db.read() as session:
            return views.show(self._runtime, session, target)

    def wait(
        self,
        *ids: str,
        timeout: float | None = None,
        on_progress: Callable[[dict[str, int]], None] | None = None,
    ) -> list[View]:
        """What `show` gives for each, once all have ended. Raises TimeoutError after `timeout`."""
        targets, began = [self._resolve(each) for each in ids], time.monotonic()
        while True:
            try:
                counts = self._counts(targets)
                if on_progress:
                    on_progress(counts)
                if not counts["pending"] and not counts["running"]:
                    return [self.show(target) for target in targets]
                state = views.counts_in_words(counts)
            except ServiceError as error:  # the jobs outlast a restart of the database
                state = str(error)
            waited_s = time.monotonic() - began
            if timeout is not None and waited_s >= timeout:
                raise TimeoutError(f"not ended after {timeout:g} s: {state}")
            time.sleep(min(0.1 + waited_s / 200, 0.5))

    def _counts(self, targets: Sequence[str]) -> dict[str, int]:
        with self._runtime.db.read() as session:
            return jobs.counts(session, targets)

    def logs(self, id: str, *, follow: bool = False) -> Iterator[str]:
        """The log of all attempts in pieces, with nothing in it that could drive a terminal."""
        job_id = self._job(id)
        reader = results.LogReader(self._runtime, job_id)

        def has_ended() -> bool:
            return views.overall_status(self._counts([job_id])) in jobs.ENDED

        return reader.follow(has_ended) if follow else reader.read()

    def fetch(
        self, id: str, destination: str | os.PathLike[str] = ".", *, checkpoint: bool = False
    ) -> View:
        """Write the outputs, or the last checkpoint. A sweep's runs get a folder each."""
        folder = Path(destination).absolute()
        return results.fetch(self._runtime, self._resolve(id), folder, checkpoint=checkpoint)

    def cancel(self, id: str, *, force: bool = False) -> View:
        """`force` frees the job without waiting for proof that its machine is gone."""
        return {"cancelled": emergency.cancel(self._runtime, self._resolve(id), force=force)}

    def _see_teardown_through(self, id: str) -> str | None:
        """A cancel is only a request until a worker acts on it, so start one if none is up.

        Returns what is in the way, if that cannot be done or does not help.
        """
        target = self._resolve(id)
        with self._runtime.db.read() as session:
            unattended = orders.unclosed(session, [target]) and self._needs_workers(session)
        if not unattended or disk_space.full_disk(
            self._runtime
        ):  # then `cancel` has ended them itself
            return None
        if self._runtime.settings.broker_url is not None:
            return views.NO_WORKER
        with self.workers():
            try:
                self.wait(target, timeout=self._runtime.wind_down_s)
            except TimeoutError:
                return str(self.show(target)["reason"])
        return None

    def _needs_workers(self, session: Session) -> bool:
        runtime = self._runtime
        here = bool(runtime.settings.local_gpus or orders.on_host(session, runtime.host))
        return not heartbeat.workers_are_up(runtime, session, here=here)

    def retry(
        self,
        id: str,
        *,
        max_price: object = None,
        max_cost: object = None,
        max_runtime: object = None,
        group_max_cost: object = None,
    ) -> View:
        """Queue the failed and cancelled jobs again, with new limits where given."""
        limits = {"max_price": max_price, "max_cost": max_cost, "max_runtime": max_runtime}
        spec = parse_job({"command": ":", "group_max_cost": group_max_cost, **limits})
        changes = spec.model_dump(mode="json", include=set(limits), exclude_none=True)
        self._warn_of_other_settings()
        retried = control.retry(self._runtime, self._resolve(id), changes, spec.group_max_cost)
        return {"retried": retried}

    def remove(self, id: str) -> View:
        return {"removed": control.remove(self._runtime, self._resolve(id))}

    def ssh_command(self, id: str) -> list[str]:
        """The argv that opens a shell in the job's folder on its machine."""
        job_id = self._job(id)
        with self._runtime.db.read() as session:
            live = orders.of_jobs(session, [job_id], only_live=True)
        if not live or not live[0].access or (live[0].rental and not live[0].host_key):
            raise InputError(f"{job_id} has no machine that is up; see `gpusched show {job_id}`")
        return open_host(self._runtime, live[0]).interactive_argv()

    def events(self, *, history: bool = False, timeout: float | None = None) -> Iterator[View]:
        """Job and alert events from now on, or from the first with `history`."""
        with self._runtime.db.read() as session:
            settled = 0 if history else events.last_id(session)
        return self._follow_events(
            settled, time.monotonic() + (math.inf if timeout is None else timeout)
        )

    def _follow_events(self, settled: int, end_at: float) -> Iterator[View]:
        given: set[int] = set()
        while True:
            with self._runtime.db.read() as session:
                recent = events.after(session, settled)
            yield from (views.event_view(event) for event in recent if event.id not in given)
            old = self._runtime.now() - _EVENT_SETTLES_S
            settled = max((event.id for event in recent if event.at < old), default=settled)
            given = {event.id for event in recent if event.id > settled}
            if time.monotonic() >= end_at:
                return
            time.sleep(0.25)

    def offers(self, file: JobFile = None, /, **fields: Any) -> View:
        """A dry run: what the job could take now, best first, and why not the rest."""
        spec, folder = submitting.read_spec(file, fields if file else {"command": ":", **fields})
        submit.check(self._runtime, spec)
        return offers.dry_run(self._runtime, spec, folder)

    def prices(self, gpu: str | None = None, *, history: object = None) -> View:
        """The lowest rent per GPU and market; with a duration for `history`, its past too."""
        span_s = None if history is None else named_duration("history", history)
        spec = parse_job({"command": ":", "gpu": gpu, "max_price": 1})
        listed = offers.price_list(self._runtime, gpu)
        submit.check(self._runtime, spec)  # after the scan, which may have seen a new GPU
        if span_s is not None:
            listed["history"] = offers.price_history(self._runtime, gpu, span_s)
        return listed

    def costs(self, by: str = "job", *, since: object = None) -> View:
        """`since` is a duration back from now."""
        start = 0 if since is None else self._runtime.now() - named_duration("since", since)
        return costs.report(self._runtime, by, start)

    def add_alert(
        self, gpu: str, max_price: object, *, gpu_count: int = 1, kind: str = "any"
    ) -> View:
        fields = {"gpu": [gpu], "max_price": max_price, "gpu_count": gpu_count, "kind": kind}
        spec = parse_job({"command": ":", **fields})
        if len(spec.gpu) != 1 or spec.max_price is None:
            raise InputError("an alert needs one gpu and a max_price")
        submit.check(self._runtime, spec)
        alert = Alert(id=secrets.token_hex(4), gpu=spec.gpu[0], gpu_count=spec.gpu_count)
        alert.kind, alert.max_price, alert.below = spec.kind, spec.max_price, False
        alert.created_at = self._runtime.now()
        with self._runtime.db.write() as session:
            session.add(alert)
        return views.alert_view(alert)

    def alerts(self) -> View:
        with self._runtime.db.read() as session:
            return {"alerts": [views.alert_view(alert) for alert in prices.alerts(session)]}

    def remove_alert(self, id: str) -> View:
        with self._runtime.db.write() as session:
            found = [alert for alert in prices.alerts(session) if id and alert.id.startswith(id)]
            if len(found) != 1:
                raise InputError(f"{id!r} names {len(found)} alerts; see `gpusched alert list`")
            session.delete(found[0])
        return {"removed": [found[0].id]}

    def backtest(
        self,
        *files: str | os.PathLike[str],
        policies: Sequence[str] = (),
        together: bool = False,
        work_h: float | None = None,
        deadline_h: float | None = None,
        availability: bool = False,
    ) -> View:
        """Replay the timing policies on trace files, or with none on the stored prices."""
        from gpusched import backtest

        options = (policies or None, together, work_h, deadline_h)
        if files and availability:
            raise InputError("availability: is for the stored history; a file has its own kind")
        if files:
            return backtest.run_files([Path(file) for file in files], *options)
        stored = offers.price_history(self._runtime, None, prices.KEPT_S)
        series = {
            "{gpu_count}x {gpu} {kind} on {provider}".format(**each): each["points"]
            for each in stored
            if each["kind"] == "spot" or not availability
        }
        end = max((each["seen_until"] for each in stored), default=None)
        return backtest.run_history(series, *options, availability=availability, end=end)

    def reap(self, *, yes: bool = False) -> View:
        """List machines that have our label and no order; end them only with `yes`."""
        return doctor.reap(self._runtime, end=yes)

    def doctor(self) -> View:
        return doctor.doctor(self._unchecked)

    def migrate(self) -> View:
        with submitting.writing_in(self._unchecked.settings.home):
            schema.migrate(self._unchecked.db)
        return {"schema": schema.HEAD}

    @contextmanager
    def workers(self) -> Iterator[None]:
        """Run the embedded workers meanwhile, unless others are up.

        They are detached, and stay after the block for as long as any job is pending or live.
        """
        runtime = self._runtime
        submitting.require_shared_stores(runtime.settings)

        def are_needed() -> bool:
            with runtime.db.read() as session:
                return self._needs_workers(session)

        def have_work() -> bool:
            with runtime.db.read() as session:
                return jobs.anything_to_do(session)

        environment = worker_environment(runtime.settings, self._overrides)
        environment[supervisor.FINGERPRINTS] = json.dumps(self._fingerprints)
        home, warn = runtime.settings.home, self._warn_of_other_settings
        with supervisor.attached(home, environment, are_needed, have_work, warn):
            yield
