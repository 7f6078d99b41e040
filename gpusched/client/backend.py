"""What `Client` and the command line need of an installation, whether it is here or on a server."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from gpusched import protocol, results
from gpusched.artifacts.progress import Tracker
from gpusched.spec.source import JobFile
from gpusched.waiting import await_end

if TYPE_CHECKING:
    from gpusched.services.caller import Caller

Fields = Mapping[str, Any]


class LogReader(Protocol):
    """Each method gives the log in pieces, from where the last one stopped."""

    def read(self) -> Iterator[str]: ...

    def read_live(self) -> Iterator[str]:
        """As `read`, for a caller that will soon ask again."""

    def follow(self) -> Iterator[str]:
        """Until the job has ended."""


class Backend(ABC):
    """`Client` describes the methods that it has too."""

    @property
    @abstractmethod
    def tracker(self) -> Tracker:
        """Of the transfers that this process makes."""

    @abstractmethod
    def local(self, what: str) -> "Caller":
        """For what cannot be done through a server. Raises InputError, which names `what`."""

    @abstractmethod
    def add(
        self,
        file: JobFile,
        fields: Fields,
        *,
        task_id: str | None = None,
        runs: Sequence[protocol.Run] | None = None,
        needs_secrets: bool = False,
    ) -> results.Added:
        """The options are those of `protocol.AddJob`."""

    @abstractmethod
    def status(
        self, ids: Sequence[str], statuses: Sequence[str], limit: int | None, offset: int = 0
    ) -> results.Status: ...

    @abstractmethod
    def target(self, id: str) -> results.Target:
        """What an id, a prefix or a name stands for."""

    @abstractmethod
    def task(self, task_id: str) -> results.Task: ...

    @abstractmethod
    def recent_names(self) -> list[str]: ...

    @abstractmethod
    def show(self, id: str) -> results.Details: ...

    def wait(
        self,
        ids: Sequence[str],
        timeout: float | None = None,
        on_progress: Callable[[results.Counts], None] | None = None,
    ) -> list[results.Details]:
        targets = [self.target(each)["id"] for each in ids]
        return await_end(
            lambda: self.counts(targets),
            lambda: list(map(self.show, targets)),
            timeout,
            on_progress,
        )

    @abstractmethod
    def counts(self, full_ids: Sequence[str]) -> results.Counts: ...

    @abstractmethod
    def log_reader(self, id: str, node: int = 0) -> LogReader: ...

    @abstractmethod
    def fetch(
        self,
        id: str,
        to: str | os.PathLike[str],
        *,
        checkpoint: bool = False,
        under_one_folder: bool = True,
    ) -> results.Fetched: ...

    @abstractmethod
    def cancel(self, id: str, *, force: bool = False) -> results.Cancelled: ...

    @abstractmethod
    def ensure_teardown(self, id: str) -> str | None:
        """After a cancel: why its machines are not being ended, if they are not."""

    @abstractmethod
    def retry(self, id: str, request: protocol.Retry) -> results.Retried: ...

    @abstractmethod
    def remove(self, id: str) -> results.Removed: ...

    @abstractmethod
    def ssh_command(self, id: str, command: Sequence[str], node: int) -> list[str]: ...

    @abstractmethod
    def forward_command(self, id: str, port: int, local_port: int | None) -> list[str]: ...

    @abstractmethod
    def ssh(self, id: str, command: Sequence[str], node: int) -> int:
        """Takes over this process's input and output. Returns the exit code, if it returns."""

    @abstractmethod
    def forward(
        self, id: str, port: int, local_port: int | None, on_ready: Callable[[], None]
    ) -> None:
        """Runs until it is interrupted."""

    @abstractmethod
    def machines(self) -> results.Machines: ...

    @abstractmethod
    def end_machine(self, id: str) -> results.EndedMachine: ...

    @abstractmethod
    def event_page(self, after: int | None) -> results.EventPage: ...

    def events(self, *, history: bool, timeout: float | None) -> Iterator[results.Event]:
        settled = 0 if history else self.event_page(None)["settled_id"]
        end_at = time.monotonic() + (math.inf if timeout is None else timeout)
        return self._events_after(settled, end_at)

    def _events_after(self, settled: int, end_at: float) -> Iterator[results.Event]:
        """The newest are read again and again, since they may be committed out of order."""
        given: set[int] = set()
        after = settled
        while True:
            page = self.event_page(after)
            yield from (event for event in page["events"] if int(event["id"]) not in given)
            ids, settled = [int(e["id"]) for e in page["events"]], max(settled, page["settled_id"])
            given = {each for each in (*given, *ids) if each > settled}
            after = settled if page["is_last"] else ids[-1]
            if page["is_last"] and time.monotonic() >= end_at:
                return
            time.sleep(0.25 * page["is_last"])

    @abstractmethod
    def offers(self, file: JobFile, fields: Fields) -> results.Offers: ...

    @abstractmethod
    def prices(self, gpu: str | None, history: object) -> results.Prices: ...

    @abstractmethod
    def costs(self, by: str, since: object) -> results.Costs: ...

    @abstractmethod
    def add_alert(self, request: protocol.AddAlert) -> results.Alert: ...

    @abstractmethod
    def alerts(self) -> results.Alerts: ...

    @abstractmethod
    def remove_alert(self, id: str) -> results.Removed: ...

    @abstractmethod
    def curves(self, id: str, name: str | None) -> results.Curves: ...

    @abstractmethod
    def workers(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def add_user(self, request: protocol.AddUser) -> results.NewToken: ...

    @abstractmethod
    def change_user(self, name: str, changes: protocol.UserChanges) -> results.User: ...

    @abstractmethod
    def remove_user(self, name: str) -> results.RemovedUser: ...

    @abstractmethod
    def users(self) -> results.Users: ...

    @abstractmethod
    def tokens(self, name: str) -> results.Tokens: ...

    @abstractmethod
    def add_token(self, name: str, request: protocol.AddToken) -> results.NewToken: ...

    @abstractmethod
    def revoke_token(self, name: str, token_id: str) -> results.Tokens: ...

    @abstractmethod
    def set_secret(self, name: str, value: protocol.SecretValue) -> results.Secrets: ...

    @abstractmethod
    def remove_secret(self, name: str) -> results.Secrets: ...

    @abstractmethod
    def secrets(self) -> results.Secrets: ...

    @abstractmethod
    def sweep_results(self, id: str) -> results.Results: ...
