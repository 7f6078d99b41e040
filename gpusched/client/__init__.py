"""The Python API. Every method returns the plain data that its command prints with `--json`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpusched import results
from gpusched.runtime import Runtime
from gpusched.services import (
    access,
    alerts,
    batches,
    costs,
    doctor,
    events,
    jobs,
    logs,
    machines,
    offers,
    orphans,
    outputs,
    prices,
    retries,
    submit_local,
    sweeps,
    workers,
)
from gpusched.services.caller import Caller
from gpusched.services.submit_local import JobFile

__all__ = ["Client"]


class Client:
    """Settings come from the environment; keyword arguments, such as `home`, override them.

    An id is a job's or a group's, a unique prefix of one, or a name.
    """

    def __init__(self, **settings: Any) -> None:
        self._caller = Caller(**settings)

    @property
    def _runtime(self) -> Runtime:
        return self._caller.runtime

    def add(self, file: JobFile = None, /, **fields: Any) -> results.Added:
        """Queue a job or a sweep. The result's `warnings` are also logged."""
        return submit_local.add(self._caller, file, fields)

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
        return batches.queue(
            self._caller, commands, available_gpus, save_dir, fields, resume=resume
        )

    def status(
        self, *ids: str, statuses: Sequence[str] = (), limit: int | None = 1000, offset: int = 0
    ) -> results.Status:
        """The newest `limit` jobs, oldest first, with counts over all and notes on providers."""
        return jobs.status(self._runtime, ids, statuses, limit, offset)

    def show(self, id: str) -> results.Details:
        return jobs.show(self._runtime, id)

    def wait(
        self,
        *ids: str,
        timeout: float | None = None,
        on_progress: Callable[[dict[str, int]], None] | None = None,
    ) -> list[results.Details]:
        """What `show` gives for each, once all have ended. Raises TimeoutError after `timeout`."""
        return jobs.wait(self._runtime, ids, timeout, on_progress)

    def logs(self, id: str, *, follow: bool = False) -> Iterator[str]:
        """The log of all attempts, in pieces, with terminal control sequences removed."""
        return logs.read(self._runtime, id, follow=follow)

    def fetch(
        self, id: str, destination: str | os.PathLike[str] = ".", *, checkpoint: bool = False
    ) -> results.Fetched:
        """Write the outputs, or the last checkpoint. A sweep's runs get a folder each."""
        return outputs.fetch(self._runtime, id, destination, checkpoint=checkpoint)

    def cancel(self, id: str, *, force: bool = False) -> results.Cancelled:
        """`force` frees the job without waiting for proof that its machine is gone."""
        return jobs.cancel(self._runtime, id, force=force)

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
        limits = {"max_price": max_price, "max_cost": max_cost, "max_runtime": max_runtime}
        limits["max_price_per_gpu"] = max_price_per_gpu
        return retries.retry(self._caller, id, limits, group_max_cost, update=update, setup=setup)

    def remove(self, id: str) -> results.Removed:
        return jobs.remove(self._runtime, id)

    def ssh_command(self, id: str, *command: str) -> list[str]:
        """The argv that opens a shell, or runs a command, in the job's folder and environment."""
        return access.ssh_command(self._runtime, id, command, terminal=not command)

    def forward_command(self, id: str, port: int, local_port: int | None = None) -> list[str]:
        """The argv that leads a port on this computer to one on the job's machine, until killed."""
        return access.forward_command(self._runtime, id, port, local_port)

    def machines(self) -> results.Machines:
        return machines.list_all(self._runtime)

    def end_machine(self, id: str) -> results.EndedMachine:
        """End a rental. Its jobs are stopped, and resume on another."""
        return machines.end(self._runtime, id)

    def events(
        self, *, history: bool = False, timeout: float | None = None
    ) -> Iterator[results.Event]:
        """Job and alert events from now on, or from the first with `history`."""
        return events.follow(self._runtime, history=history, timeout=timeout)

    def offers(self, file: JobFile = None, /, **fields: Any) -> results.Offers:
        """A dry run: the offers that the job could take now, best first, and the rejected ones."""
        return offers.for_job(self._runtime, file, fields)

    def prices(self, gpu: str | None = None, *, history: object = None) -> results.Prices:
        """The lowest rent per GPU and market. A duration for `history` adds past prices."""
        return prices.report(self._runtime, gpu, history)

    def costs(self, by: str = "job", *, since: object = None) -> results.Costs:
        """`since` is a duration back from now."""
        return costs.report(self._runtime, by, since)

    def add_alert(
        self, gpu: str, max_price: object, *, gpu_count: int = 1, kind: str = "any"
    ) -> results.Alert:
        return alerts.add(self._runtime, gpu, max_price, gpu_count, kind)

    def alerts(self) -> results.Alerts:
        return alerts.list_all(self._runtime)

    def remove_alert(self, id: str) -> results.Removed:
        return alerts.remove(self._runtime, id)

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
        return prices.backtest(
            self._caller, files, policies, together, work_h, deadline_h, availability
        )

    def reap(self, *, yes: bool = False) -> results.Orphans:
        """List machines that have our label and no order; end them only with `yes`."""
        return orphans.reap(self._runtime, end=yes)

    def doctor(self) -> results.Checks:
        return doctor.doctor(self._caller.unchecked)

    def curves(self, id: str, name: str | None = None) -> results.Curves:
        """The points of a job's or a group's metrics, or of the one that is named."""
        return sweeps.all_curves(self._runtime, id, name)

    def migrate(self) -> results.Migrated:
        return self._caller.migrate()

    @contextmanager
    def workers(self) -> Iterator[None]:
        """Run the embedded workers during the block, unless others are up.

        They are detached, and stay after the block for as long as any job is pending or running.
        """
        with workers.embedded(self._caller):
            yield

    # Last, since from here on the name hides the module.
    def results(self, id: str) -> results.Results:
        """The parameters, last metrics and costs of a group's jobs, best first."""
        return sweeps.results(self._runtime, id)
