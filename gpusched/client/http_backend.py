"""An installation on a server. It needs only a URL and a token, and stores nothing here."""

import logging
import os
import secrets
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, cast

from urllib3.exceptions import HTTPError

from gpusched import protocol, results
from gpusched.artifacts import fetching, tar_stream, trees
from gpusched.artifacts.progress import Tracker
from gpusched.client.backend import Backend, Fields, LogReader
from gpusched.client.connection import READING_S, SENDING_S, Connection, Unavailable, cause_of, path
from gpusched.client.login import LOCAL, Login
from gpusched.client.remote_log import RemoteLog
from gpusched.client.uploads import Uploader
from gpusched.errors import GpuschedError, InputError, ServiceError
from gpusched.settings import Settings
from gpusched.settings.warnings import warn_about_settings
from gpusched.spec import JobSpec
from gpusched.spec.fields import check_ports
from gpusched.spec.source import JobFile, Rereader, Source, first_to_rent, read_specs, updated
from gpusched.spec.units import named_duration
from gpusched.text import native, printable
from gpusched.wording import NO_WORKER, files_differ

log = logging.getLogger(__name__)

_STATUSES = ("pending", "running", "completed", "failed", "cancelled")
_FETCH_TRIES = 3


def _job_fields(spec: JobSpec, stages: dict[str, JobSpec]) -> dict[str, Any]:
    """Only what was given, so that a server of another release meets no field needlessly."""

    def given(each: JobSpec) -> dict[str, Any]:
        return each.model_dump(mode="json", exclude_unset=True)

    if not stages:
        return given(spec)
    whole = {name: value for name, value in given(spec).items() if name != "command"}
    return whole | {"stages": {name: given(each) for name, each in stages.items()}}


def _given(request: protocol.Request) -> dict[str, Any]:
    return request.model_dump(mode="json", exclude_unset=True)


def _seconds(name: str, duration: object) -> str | None:
    return None if duration is None else f"{named_duration(name, duration):f}"


class HttpBackend(Backend):
    def __init__(self, login: Login, settings: Settings) -> None:
        warn_about_settings()
        self._connection, self._settings, self._tracker = Connection(login), settings, Tracker()

    # The casts trust the server, whose routes return these same types.

    def _get(self, *steps: str, **query: Any) -> Any:
        return self._connection.get(path(*steps), **query)

    def _send(self, method: str, *steps: str, body: Any = None, patience_s: float = 0) -> Any:
        return self._connection.send(method, path(*steps), body, patience_s=patience_s)

    def _uploader(self) -> Uploader:
        return Uploader(self._connection, self._settings, self._tracker)

    @property
    def tracker(self) -> Tracker:
        return self._tracker

    def local(self, what: str) -> NoReturn:
        raise InputError(
            f"{what} works only on the computer that has the database, and you are using the server"
            f" {self._connection.login.url}; run it there, or set GPUSCHED_API_URL={LOCAL}"
        )

    def me(self) -> results.User:
        return cast(results.User, self._get("me"))

    def add(
        self,
        file: JobFile,
        fields: Fields,
        *,
        task_id: str | None = None,
        runs: Sequence[protocol.Run] | None = None,
        needs_secrets: bool = False,
    ) -> results.Added:
        (spec, stages, folder, converted), uploader = read_specs(file, fields), self._uploader()
        for name, each in (stages or {"": spec}).items():
            uploader.include(name, folder, each.inputs)
        body = {
            "job": _job_fields(spec, stages),
            "source": dict(Source.here(file, folder, fields)),
            "runs": list(map(_given, runs)) if runs else None,
            "task_id": task_id,
            "needs_secrets": needs_secrets,
        }
        key = {"Idempotency-Key": secrets.token_hex(16)}
        submit = partial(self._connection.send, "POST", "/jobs", headers=key, patience_s=SENDING_S)
        try:
            added: results.Added = uploader.send(lambda lists: submit(body | {"inputs": lists}))
        except Unavailable as error:
            doubt = "; before you add the job again, see `gpusched status`"
            raise ServiceError(f"{error}{doubt * self._connection.has_connected}") from None
        notes = dict.fromkeys([*converted, *added.get("warnings", ()), *uploader.notes])
        added["warnings"] = list(map(printable, notes))
        for warning in added["warnings"]:
            log.warning("note: %s", warning)
        return added

    def status(
        self, ids: Sequence[str], statuses: Sequence[str], limit: int | None, offset: int = 0
    ) -> results.Status:
        page = {"everything": True} if limit is None else {"limit": limit}
        given = {"id": [each.encode(errors="replace") for each in ids], "status": statuses}
        return cast(results.Status, self._get("jobs", **given, **page, offset=offset))

    def target(self, id: str) -> results.Target:
        return cast(results.Target, self._get("jobs", id, "counts"))

    def task(self, task_id: str) -> results.Task:
        return cast(results.Task, self._get("tasks", task_id))

    def recent_names(self) -> list[str]:
        return cast(list[str], self._get("names"))

    def show(self, id: str) -> results.Details:
        return cast(results.Details, self._get("jobs", id))

    def counts(self, full_ids: Sequence[str]) -> results.Counts:
        totals = Counter(dict.fromkeys(_STATUSES, 0))
        for each in set(full_ids):
            totals.update(self.task(each)["counts"])
        return dict(totals)

    def log_reader(self, id: str, node: int = 0) -> LogReader:
        return RemoteLog(self._connection, self._job_id(id), node)

    def _job_id(self, id: str) -> str:
        if (target := self.target(id))["is_group"]:
            raise InputError(f"{target['id']} is a group; name one of its jobs")
        return target["id"]

    def fetch(
        self,
        id: str,
        to: str | os.PathLike[str],
        *,
        checkpoint: bool = False,
        under_one_folder: bool = True,
    ) -> results.Fetched:
        plan = self._get("jobs", id, "fetch-plan", checkpoint=checkpoint)
        plan["folder"] = plan["folder"] if under_one_folder else "."
        return fetching.fetch(plan, to, partial(self._download, checkpoint))

    def _download(self, checkpoint: bool, job_id: str, folder: Path) -> list[Path]:
        """A file appears only once it is whole, so a broken download is simply made again."""
        route, query = path("jobs", job_id, "files"), {"checkpoint": checkpoint}
        for tries in range(_FETCH_TRIES):
            patience_s = SENDING_S if tries else READING_S
            with (
                self._connection.request(
                    "GET", route, query=query, stream=True, patience_s=patience_s
                ) as reply,
                self._tracker.tracking("fetching", int(reply.headers[protocol.BYTES_HEADER])),
            ):
                try:
                    found = tar_stream.read(cast(Any, reply.raw))
                    if (first := next(found, None)) is None:
                        return []
                    contents = chain([first], found)
                    counted = ((e, self._tracker.counted(chunks)) for e, chunks in contents)
                    return trees.unpack(counted, folder)
                except (HTTPError, tarfile.TarError) as error:
                    cause = cause_of(error)
        raise ServiceError(f"the download of {job_id}'s files broke off: {cause}")

    def cancel(self, id: str, *, force: bool = False) -> results.Cancelled:
        cancelled = self._connection.request(
            "POST", path("jobs", id, "cancel"), query={"force": force}, patience_s=READING_S
        )
        return cast(results.Cancelled, cancelled.json())

    def ensure_teardown(self, id: str) -> str | None:
        view = self.status([id], (), 0)
        return NO_WORKER if view["counts"]["running"] and NO_WORKER in view["notes"] else None

    def retry(self, id: str, request: protocol.Retry) -> results.Retried:
        target, uploader = self.target(id)["id"], self._uploader()
        found: results.JobSources = self._get("jobs", target, "sources", update=request.update)
        body = request.model_dump(mode="json", exclude_defaults=True)
        if request.update:
            body["fields"], notes = _read_again(found, uploader), uploader.notes
        else:
            notes = list(_stale_notes(found, uploader))
        retried: results.Retried = uploader.send(
            lambda lists: self._send("POST", "jobs", target, "retry", body=body | {"inputs": lists})
        )
        retried["notes"] += map(printable, dict.fromkeys(notes))
        return retried

    def remove(self, id: str) -> results.Removed:
        return cast(results.Removed, self._send("DELETE", "jobs", id))

    def ssh_command(self, id: str, command: Sequence[str], node: int) -> list[str]:
        from gpusched.client import tunnels

        job_id = self._reachable(id, node=node)
        return tunnels.argv(self._connection.login, "ssh", job_id, str(node), *command)

    def forward_command(self, id: str, port: int, local_port: int | None) -> list[str]:
        from gpusched.client import tunnels

        check_ports(port, local_port)
        ports = str(port), str(local_port or port)
        return tunnels.argv(self._connection.login, "forward", self._reachable(id, port), *ports)

    def _reachable(self, id: str, port: int | None = None, node: int = 0) -> str:
        return str(self._get("jobs", id, "access", port=port, node=node)["id"])

    def ssh(self, id: str, command: Sequence[str], node: int) -> int:
        from gpusched.client import tunnels

        return tunnels.shell(self._connection, self._reachable(id, node=node), command, node)

    def forward(
        self, id: str, port: int, local_port: int | None, on_ready: Callable[[], None]
    ) -> None:
        from gpusched.client import tunnels

        check_ports(port, local_port)
        job_id = self._reachable(id, port)
        tunnels.forward(self._connection, job_id, port, local_port or port, on_ready)

    def machines(self) -> results.Machines:
        return cast(results.Machines, self._get("machines"))

    def end_machine(self, id: str) -> results.EndedMachine:
        return cast(results.EndedMachine, self._send("DELETE", "machines", id))

    def event_page(self, after: int | None) -> results.EventPage:
        reply = self._connection.request(
            "GET", "/events", query={"after": after}, patience_s=SENDING_S
        )
        return cast(results.EventPage, reply.json())

    def offers(self, file: JobFile, fields: Fields) -> results.Offers:
        spec, stages, folder, notes = read_specs(
            file, fields if file else {"command": ":", **fields}
        )
        size = self._uploader().size(folder, first_to_rent(spec, stages)[1].inputs)
        body = {"job": _job_fields(spec, stages), "input_bytes": size}
        found: results.Offers = self._send("POST", "offers", body=body, patience_s=READING_S)
        found["notes"] += notes
        return found

    def prices(self, gpu: str | None, history: object) -> results.Prices:
        found: results.Prices = self._get("prices", gpu=gpu, history=_seconds("history", history))
        for series in found.get("history", ()):
            series["points"] = [(at, usd) for at, usd in series["points"]]
        return found

    def costs(self, by: str, since: object) -> results.Costs:
        return cast(results.Costs, self._get("costs", by=by, since=_seconds("since", since)))

    def add_alert(self, request: protocol.AddAlert) -> results.Alert:
        return cast(results.Alert, self._send("POST", "alerts", body=_given(request)))

    def alerts(self) -> results.Alerts:
        return cast(results.Alerts, self._get("alerts"))

    def remove_alert(self, id: str) -> results.Removed:
        return cast(results.Removed, self._send("DELETE", "alerts", id))

    def curves(self, id: str, name: str | None) -> results.Curves:
        found: results.Curves = self._get("jobs", id, "curves", name=name)
        for curve in found["curves"]:
            curve["points"] = [(step, value) for step, value in curve["points"]]
        return found

    def workers(self) -> AbstractContextManager[None]:
        return nullcontext()  # the server has its own

    def add_user(self, request: protocol.AddUser) -> results.NewToken:
        return cast(results.NewToken, self._send("POST", "users", body=_given(request)))

    def change_user(self, name: str, changes: protocol.UserChanges) -> results.User:
        return cast(results.User, self._send("PATCH", "users", name, body=_given(changes)))

    def remove_user(self, name: str) -> results.RemovedUser:
        return cast(results.RemovedUser, self._send("DELETE", "users", name))

    def users(self) -> results.Users:
        return cast(results.Users, self._get("users"))

    def tokens(self, name: str) -> results.Tokens:
        return cast(results.Tokens, self._get("users", name, "tokens"))

    def add_token(self, name: str, request: protocol.AddToken) -> results.NewToken:
        made = self._send("POST", "users", name, "tokens", body=_given(request))
        return cast(results.NewToken, made)

    def revoke_token(self, name: str, token_id: str) -> results.Tokens:
        return cast(results.Tokens, self._send("DELETE", "users", name, "tokens", token_id))

    def set_secret(self, name: str, value: protocol.SecretValue) -> results.Secrets:
        return cast(results.Secrets, self._send("PUT", "secrets", name, body=_given(value)))

    def remove_secret(self, name: str) -> results.Secrets:
        return cast(results.Secrets, self._send("DELETE", "secrets", name))

    def secrets(self) -> results.Secrets:
        return cast(results.Secrets, self._get("secrets"))

    def sweep_results(self, id: str) -> results.Results:
        return cast(results.Results, self._get("jobs", id, "results"))


def _with_inputs(job: results.JobSource) -> JobSpec:
    return JobSpec.model_validate({"command": ":", "inputs": job["inputs"]})


def _read_again(found: results.JobSources, uploader: Uploader) -> dict[str, dict[str, Any]]:
    """Each job's new fields, from its file. Its inputs are given to the uploader."""
    rereader, fields = Rereader(), {}
    for job in found["jobs"]:
        source = Source.model_construct(**job["source"])
        source.require_here(job["id"])
        fields[job["id"]] = changes = rereader.changes(source, job["stage"], job["subfolder"])
        spec = updated(_with_inputs(job), changes)
        uploader.include(job["id"], Path(native(source.folder)), spec.inputs)
    return fields


def _stale_notes(found: results.JobSources, uploader: Uploader) -> Iterator[str]:
    for pointer, job in {job["snapshot"]: job for job in found["jobs"]}.items():
        source = Source.model_construct(**job["source"])
        if source.is_here and pointer in found["snapshots"]:
            stored = (trees.Entry(kind="file", **each) for each in found["snapshots"][pointer])
            with suppress(GpuschedError):  # the stored ones still serve
                base, rules = Path(native(source.folder)), _with_inputs(job).inputs
                if paths := uploader.changed(base, rules, stored):
                    yield files_differ(paths)
