"""The installation whose database this process reaches itself."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from gpusched import protocol, results
from gpusched.artifacts.progress import Tracker
from gpusched.client.backend import Backend, Fields, LogReader
from gpusched.runtime import Runtime
from gpusched.services import (
    access,
    alerts,
    costs,
    events,
    ids,
    jobs,
    logs,
    machines,
    offers,
    outputs,
    prices,
    retries,
    secrets,
    submit,
    submit_local,
    sweeps,
    users,
    workers,
)
from gpusched.services.caller import Caller, writing_in
from gpusched.spec.source import JobFile
from gpusched.text import job_id_for


class LocalBackend(Backend):
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    @property
    def _runtime(self) -> Runtime:
        return self._caller.runtime

    @property
    def tracker(self) -> Tracker:
        return self._caller.unchecked.artifacts.tracker

    def local(self, what: str) -> Caller:
        return self._caller

    def add(
        self,
        file: JobFile,
        fields: Fields,
        *,
        task_id: str | None = None,
        runs: Sequence[protocol.Run] | None = None,
        needs_secrets: bool = False,
    ) -> results.Added:
        submission = submit_local.prepare(self._caller, file, fields)
        if task_id:
            submission = replace(submission, id=job_id_for(task_id), may_repeat=True)
        if runs:
            submission = replace(submission, batch=submit.entries_of(runs))
        if needs_secrets:
            with writing_in(self._caller.settings.home):
                secrets.require_secrets(self._runtime, [part.spec for part in submission.parts])
        return submit_local.send(self._caller, submission)

    def status(
        self, ids: Sequence[str], statuses: Sequence[str], limit: int | None, offset: int = 0
    ) -> results.Status:
        return jobs.status(self._runtime, ids, statuses, limit, offset)

    def target(self, id: str) -> results.Target:
        return jobs.target(self._runtime, id)

    def task(self, task_id: str) -> results.Task:
        return ids.task(self._runtime, task_id)

    def recent_names(self) -> list[str]:
        """Where there is no database yet, none is made."""
        return ids.recent_names(self._runtime) if self._caller.settings.has_database else []

    def show(self, id: str) -> results.Details:
        return jobs.show(self._runtime, id)

    def counts(self, full_ids: Sequence[str]) -> results.Counts:
        return jobs.counts(self._runtime, full_ids)

    def log_reader(self, id: str, node: int = 0) -> LogReader:
        return logs.LogReader(self._runtime, ids.find_job(self._runtime, id), node)

    def fetch(
        self,
        id: str,
        to: str | os.PathLike[str],
        *,
        checkpoint: bool = False,
        under_one_folder: bool = True,
    ) -> results.Fetched:
        return outputs.fetch(
            self._runtime, id, to, checkpoint=checkpoint, under_one_folder=under_one_folder
        )

    def cancel(self, id: str, *, force: bool = False) -> results.Cancelled:
        return jobs.cancel(self._runtime, id, force=force)

    def ensure_teardown(self, id: str) -> str | None:
        return workers.ensure_teardown(self._caller, id)

    def retry(self, id: str, request: protocol.Retry) -> results.Retried:
        self._caller.warn_if_workers_differ()
        return retries.retry(self._runtime, id, request, is_local=True)

    def remove(self, id: str) -> results.Removed:
        return jobs.remove(self._runtime, id)

    def ssh_command(self, id: str, command: Sequence[str], node: int) -> list[str]:
        return access.ssh_command(self._runtime, id, command, node, terminal=not command)

    def forward_command(self, id: str, port: int, local_port: int | None) -> list[str]:
        return access.forward_command(self._runtime, id, port, local_port)

    def ssh(self, id: str, command: Sequence[str], node: int) -> int:
        argv = self.ssh_command(id, command, node)
        os.execvp(argv[0], argv)

    def forward(
        self, id: str, port: int, local_port: int | None, on_ready: Callable[[], None]
    ) -> None:
        argv = self.forward_command(id, port, local_port)
        on_ready()
        os.execvp(argv[0], argv)

    def machines(self) -> results.Machines:
        return machines.list_all(self._runtime)

    def end_machine(self, id: str) -> results.EndedMachine:
        return machines.end(self._runtime, id)

    def event_page(self, after: int | None) -> results.EventPage:
        return events.page(self._runtime, after)

    def offers(self, file: JobFile, fields: Fields) -> results.Offers:
        return offers.for_job(self._runtime, file, fields)

    def prices(self, gpu: str | None, history: object) -> results.Prices:
        return prices.report(self._runtime, gpu, history)

    def costs(self, by: str, since: object) -> results.Costs:
        return costs.report(self._runtime, by, since)

    def add_alert(self, request: protocol.AddAlert) -> results.Alert:
        return alerts.add(self._runtime, request)

    def alerts(self) -> results.Alerts:
        return alerts.list_all(self._runtime)

    def remove_alert(self, id: str) -> results.Removed:
        return alerts.remove(self._runtime, id)

    def curves(self, id: str, name: str | None) -> results.Curves:
        return sweeps.all_curves(self._runtime, id, name)

    def workers(self) -> AbstractContextManager[None]:
        return workers.embedded(self._caller)

    def add_user(self, request: protocol.AddUser) -> results.NewToken:
        return users.add(self._runtime, request)

    def change_user(self, name: str, changes: protocol.UserChanges) -> results.User:
        return users.change(self._runtime, name, changes)

    def remove_user(self, name: str) -> results.RemovedUser:
        return users.remove(self._runtime, name)

    def users(self) -> results.Users:
        return users.list_all(self._runtime)

    def tokens(self, name: str) -> results.Tokens:
        return users.tokens_of(self._runtime, name)

    def add_token(self, name: str, request: protocol.AddToken) -> results.NewToken:
        return users.add_token(self._runtime, name, request)

    def revoke_token(self, name: str, token_id: str) -> results.Tokens:
        return users.revoke_token(self._runtime, name, token_id)

    def set_secret(self, name: str, value: protocol.SecretValue) -> results.Secrets:
        return secrets.store(self._runtime, name, value)

    def remove_secret(self, name: str) -> results.Secrets:
        return secrets.remove(self._runtime, name)

    def secrets(self) -> results.Secrets:
        return secrets.list_all(self._runtime)

    def sweep_results(self, id: str) -> results.Results:
        return sweeps.results(self._runtime, id)
