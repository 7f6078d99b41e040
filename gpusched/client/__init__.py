"""The Python API. Every method returns the plain data that its command prints with `--json`."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpusched import protocol, results
from gpusched.client.login import connect
from gpusched.spec.source import JobFile

if TYPE_CHECKING:
    from gpusched.runtime import Runtime

log = logging.getLogger(__name__)

__all__ = ["Client"]


class Client:
    """Settings come from the environment; keyword arguments, such as `home`, override them.

    With `api_url`, or after `gpusched login`, it works through a server.
    An id is a job's or a group's, a unique prefix of one, or a name.
    """

    def __init__(self, **settings: Any) -> None:
        self._backend = connect(**settings)

    @property
    def _runtime(self) -> "Runtime":
        return self._backend.local("this").runtime

    def add(self, file: JobFile = None, /, **fields: Any) -> results.Added:
        """Queue a job or a sweep. The result's `warnings` are also logged."""
        return self._backend.add(file, fields)

    def queue(
        self,
        commands: Sequence[str],
        /,
        *,
        available_gpus: Sequence[str | int] | None = None,
        save_dir: str | os.PathLike[str] = "log",
        resume: bool = False,
        **fields: Any,
    ) -> results.Added:
        """Queue commands on this machine's slots. `resume` finds an identical earlier batch."""
        caller = self._backend.local("queue")
        from gpusched.services import batches

        return batches.queue(caller, commands, available_gpus, save_dir, fields, resume=resume)

    def status(
        self, *ids: str, statuses: Sequence[str] = (), limit: int | None = 1000, offset: int = 0
    ) -> results.Status:
        """The newest `limit` jobs, oldest first, with counts over all and notes on providers."""
        return self._backend.status(ids, statuses, limit, offset)

    def show(self, id: str) -> results.Details:
        return self._backend.show(id)

    def wait(
        self,
        *ids: str,
        timeout: float | None = None,
        on_progress: Callable[[dict[str, int]], None] | None = None,
    ) -> list[results.Details]:
        """What `show` gives for each, once all have ended. Raises TimeoutError after `timeout`."""
        return self._backend.wait(ids, timeout, on_progress)

    def logs(self, id: str, *, follow: bool = False, node: int = 0) -> Iterator[str]:
        """The log of all attempts, in pieces, with terminal control sequences removed."""
        reader = self._backend.log_reader(id, node)
        return reader.follow() if follow else reader.read()

    def fetch(
        self, id: str, destination: str | os.PathLike[str] = ".", *, checkpoint: bool = False
    ) -> results.Fetched:
        """Write the outputs, or the last checkpoint. A sweep's runs get a folder each."""
        return self._backend.fetch(id, destination, checkpoint=checkpoint)

    def cancel(self, id: str, *, force: bool = False) -> results.Cancelled:
        """`force` frees the job without waiting for proof that its machine is gone."""
        return self._backend.cancel(id, force=force)

    def retry(
        self,
        id: str,
        *,
        max_price: object = None,
        max_cost: object = None,
        max_runtime: object = None,
        group_max_cost: object = None,
        max_price_per_gpu: object = None,
        update: bool = False,
        setup: bool = False,
    ) -> results.Retried:
        """Queue the failed and cancelled jobs again, with new limits where given.

        `update` sends the current inputs, and `setup` repeats the setup even on a warm machine.
        """
        given = {"max_price": max_price, "max_cost": max_cost, "max_runtime": max_runtime}
        given |= {"max_price_per_gpu": max_price_per_gpu, "group_max_cost": group_max_cost}
        request = protocol.parse(protocol.Retry, given | {"update": update, "setup": setup})
        retried = self._backend.retry(id, request)
        for note in retried["notes"]:
            log.warning("note: %s", note)
        return retried

    def remove(self, id: str) -> results.Removed:
        return self._backend.remove(id)

    def ssh_command(self, id: str, *command: str, node: int = 0) -> list[str]:
        """The argv that opens a shell, or runs a command, in the job's folder and environment."""
        return self._backend.ssh_command(id, command, node)

    def forward_command(self, id: str, port: int, local_port: int | None = None) -> list[str]:
        """The argv that leads a port on this computer to one on the job's machine, until killed."""
        return self._backend.forward_command(id, port, local_port)

    def machines(self) -> results.Machines:
        return self._backend.machines()

    def end_machine(self, id: str) -> results.EndedMachine:
        """End a rental. Its jobs are stopped, and resume on another."""
        return self._backend.end_machine(id)

    def events(
        self, *, history: bool = False, timeout: float | None = None
    ) -> Iterator[results.Event]:
        """Job and alert events from now on, or from the first with `history`."""
        return self._backend.events(history=history, timeout=timeout)

    def offers(self, file: JobFile = None, /, **fields: Any) -> results.Offers:
        """A dry run: the offers that the job could take now, best first, and the rejected ones."""
        return self._backend.offers(file, fields)

    def prices(self, gpu: str | None = None, *, history: object = None) -> results.Prices:
        """The lowest rent per GPU and market. A duration for `history` adds past prices."""
        return self._backend.prices(gpu, history)

    def costs(self, by: str = "job", *, since: object = None) -> results.Costs:
        """`since` is a duration back from now."""
        return self._backend.costs(by, since)

    def add_alert(
        self, gpu: str, max_price: object, *, gpu_count: int = 1, kind: str = "any"
    ) -> results.Alert:
        given = {"gpu": gpu, "max_price": max_price, "gpu_count": gpu_count, "kind": kind}
        return self._backend.add_alert(protocol.parse(protocol.AddAlert, given))

    def alerts(self) -> results.Alerts:
        return self._backend.alerts()

    def remove_alert(self, id: str) -> results.Removed:
        return self._backend.remove_alert(id)

    def backtest(
        self,
        *files: str | os.PathLike[str],
        policies: Sequence[str] = (),
        together: bool = False,
        work_h: float | None = None,
        deadline_h: float | None = None,
        availability: bool = False,
    ) -> results.Backtest:
        """Replay the timing policies on trace files, or with none on the stored prices."""
        runtime = None if files else self._backend.local("backtest without files").runtime
        from gpusched.services import prices

        return prices.backtest(runtime, files, policies, together, work_h, deadline_h, availability)

    def reap(self, *, yes: bool = False) -> results.Orphans:
        """List machines that have our label and no order; end them only with `yes`."""
        runtime = self._backend.local("reap").runtime
        from gpusched.services import orphans

        return orphans.reap(runtime, end=yes)

    def doctor(self) -> results.Checks:
        runtime = self._backend.local("doctor").unchecked
        from gpusched.services import doctor

        return doctor.doctor(runtime)

    def curves(self, id: str, name: str | None = None) -> results.Curves:
        """The points of a job's or a group's metrics, or of the one that is named."""
        return self._backend.curves(id, name)

    def migrate(self) -> results.Migrated:
        return self._backend.local("migrate").migrate()

    @contextmanager
    def workers(self) -> Iterator[None]:
        """Run the embedded workers during the block, unless others are up.

        They are detached, and stay after the block for as long as any job is pending or running.
        """
        with self._backend.workers():
            yield

    # Last, since from here on the name hides the module.
    def results(self, id: str) -> results.Results:
        """The parameters, last metrics and costs of a group's jobs, best first."""
        return self._backend.sweep_results(id)
