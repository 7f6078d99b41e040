"""The commands that reach a job's machine: a shell, one command, or a tunnel to a port."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusched.errors import Forbidden, InputError
from gpusched.lifecycle.context import open_host
from gpusched.placement.matching import closed_pool
from gpusched.remote.host import Host, Run
from gpusched.remote.transports.base import Transport
from gpusched.runtime import Runtime
from gpusched.services.ids import check_node, find_job
from gpusched.spec import JobSpec
from gpusched.spec.fields import check_ports
from gpusched.store import jobs, orders
from gpusched.store.models import Job
from gpusched.store.orders import Order

_CANNOT_FORWARD = "this machine's provider cannot forward ports"


def _on_its_machine(runtime: Runtime, id: str, node: int = 0) -> tuple[Order, Job]:
    """A machine that is kept warm for the job counts, although the job's folder is gone."""
    job_id = find_job(runtime, id)
    check_node(runtime, job_id, node)
    with runtime.db.read() as session:
        job = jobs.get(session, job_id)
        found = [
            o for o in orders.unclosed(session, [job_id]) if o.attempt.live or o.instance.idle_since
        ]
    found = [each for each in found if each.attempt.rank == node]
    order = max(found, key=lambda each: each.attempt.created_at, default=None)
    if (
        not order
        or not order.instance.access
        or (order.instance.rental and not order.instance.host_key)
    ):
        raise InputError(f"{job_id} has no machine that is up; see `gpusched show {job_id}`")
    return order, job


def ssh_command(
    runtime: Runtime, id: str, command: Sequence[str], node: int, *, terminal: bool
) -> list[str]:
    order, job = _on_its_machine(runtime, id, node)
    env = JobSpec.model_validate(job.spec).env | {"GPUSCHED_JOB_ID": job.id}
    in_place = Run(command="", env=env, workdir=job.origin.get("folder"))
    return open_host(runtime, order).interactive_argv(command, in_place, terminal=terminal)


class Relay(NamedTuple):
    """A process for the server to run, whose input and output it passes to and from a client."""

    argv: list[str]
    environment: Mapping[str, str] | None


def _host_for_a_client(runtime: Runtime, id: str, node: int = 0) -> Host:
    order, job = _on_its_machine(runtime, id, node)
    instance = order.instance
    if not (instance.rental or runtime.actor.may_use("pools", instance.provider)):
        raise Forbidden(closed_pool(instance.provider, runtime.actor.name))
    if instance.worker_host not in (None, runtime.host):
        raise InputError(f"only {instance.worker_host} can reach the machine of {job.id}")
    return open_host(runtime, order)


def shell_relay(
    runtime: Runtime, id: str, command: Sequence[str], node: int, *, terminal: bool
) -> Relay:
    host = _host_for_a_client(runtime, id, node)
    argv = host.interactive_argv(command, terminal=terminal)
    if argv[0] == "ssh":  # whose escape key would let the client open tunnels from the server
        argv[1:1] = ["-e", "none"]
    return Relay(argv, host.shell.transport.environment())


def port_relay(runtime: Runtime, id: str, port: int) -> Relay:
    transport = _forwarding(_host_for_a_client(runtime, id), port)
    if (argv := transport.connect_argv(port)) is None:
        raise InputError(_CANNOT_FORWARD)
    return Relay(argv, transport.environment())


def forward_command(runtime: Runtime, id: str, port: int, local_port: int | None) -> list[str]:
    check_ports(port, local_port)
    transport = _forwarding(open_host(runtime, _on_its_machine(runtime, id)[0]), port)
    if (argv := transport.forward_argv(local_port or port, port)) is None:
        raise InputError(_CANNOT_FORWARD)
    return argv


def _forwarding(host: Host, port: int) -> Transport:
    if host.access.scheduled:
        raise InputError(
            "gpusched cannot reach a cluster's compute node, so it cannot forward a port"
        )
    if host.access.is_local:
        raise InputError(
            f"the job runs on a worker's own computer, where it is at localhost:{port}"
        )
    return host.shell.transport
