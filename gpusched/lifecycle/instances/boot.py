"""await_ready: wait until the machine answers over SSH and runs the image, or give up on it."""

from contextlib import suppress

from gpusched.errors import InputError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.context import ACCESS, StepContext
from gpusched.lifecycle.instances import image_login, parking, preemption, probe, status
from gpusched.lifecycle.transitions import Transition
from gpusched.placement import images
from gpusched.providers.base import ProviderError
from gpusched.remote import vm
from gpusched.remote.errors import HostKeyChanged, RemoteError
from gpusched.store.states import AllocationState, EndReason, InstanceState

POLL_INTERVALS_WHILE_BOOTING = 3  # the provider's listing wakes the order sooner
POLLS_FOR_A_PORT = 4  # ports may be mapped one by one
NO_SSH_PORT = "its host has no public SSH port"
MOST_CONTAINER_TRIES = 5  # Docker and the GPU driver may come up after SSH


def await_ready(ctx: StepContext) -> Transition:
    instance = ctx.instance
    if instance.state == InstanceState.PARKED:
        return parking.await_restart(ctx)
    if ctx.attempt.stop_reason:
        return ctx.end_as_asked()
    began = instance.held_from if instance.rental else instance.create_done_at
    waited_s = ctx.now() - (began or instance.created_at)
    has_answered = instance.host_key is not None
    limit_s = time_limits.ready_within_s(ctx) if has_answered else time_limits.boot_timeout_s(ctx)
    left_s = limit_s - waited_s
    try:
        machine = status.poll(ctx)
        if machine is None:
            again = ctx.retry(f"{instance.provider} does not show the machine")
        elif ending := preemption.ending_for(ctx, machine):
            return ending
        elif machine.state == "queued" and machine.access is None:
            instance.create_done_at = ctx.now()  # the wait in the queue is no boot time
            return ctx.retry(machine.detail or "waiting in the queue")
        elif machine.state == "booting" and not instance.rental:
            left_s = ctx.settings.boot_timeout - waited_s
            again = ctx.retry(machine.detail or "it is still starting")
        elif machine.state == "booting":
            again = ctx.again(
                min(POLL_INTERVALS_WHILE_BOOTING * ctx.settings.poll_interval, left_s)
            )
        elif machine.lacks_ssh and not has_answered:
            if ctx.row.last_error == NO_SSH_PORT and ctx.row.retry_count >= POLLS_FOR_A_PORT:
                return preemption.end_bad_host(ctx, NO_SSH_PORT)
            again = ctx.retry(NO_SSH_PORT)
        elif machine.access is None:
            again = ctx.retry("it has no SSH address yet")
        else:
            if not has_answered:
                _connect(ctx, waited_s)
            left_s = time_limits.ready_within_s(ctx) - waited_s
            again = _prepare(ctx)
            if again.state != InstanceState.BOOTING:
                return again
    except HostKeyChanged as error:
        return preemption.end_bad_host(ctx, str(error))
    except ProviderError as error:
        if left_s <= 0:  # no evidence against the host
            detail = f"not known to be up after {waited_s:.0f} s: {error}"
            return ctx.end(EndReason.LOST, detail, reachable=False)
        again = ctx.retry(error)
    except RemoteError as error:
        if instance.rental and instance.machine_id and not instance.host_key:
            with suppress(ProviderError):  # a worker may have died before it attached the key
                ctx.provider.authorize(instance.machine_id, ctx.runtime.ssh_keys[1])
        again = ctx.retry(f"it does not answer yet: {error}")
    if left_s <= 0:
        problem = again.error or (
            f"image {ctx.spec.image} is still being pulled; raise GPUSCHED_BOOT_TIMEOUT"
            if instance.host_key
            else "it is still booting"
        )
        return preemption.end_bad_host(ctx, f"not up after {waited_s:.0f} s: {problem}")
    return again


def _connect(ctx: StepContext, waited_s: float) -> None:
    ctx.instance.host_key = ctx.host.connect()
    if ctx.instance.rental:
        ctx.remember("boot_s", waited_s)
        ctx.note("ready", f"SSH answers after {waited_s:.0f} s")
    if time_limits.uses_docker(ctx):
        ctx.note("pulling", f"pulling image {ctx.spec.image}")


def _prepare(ctx: StepContext) -> Transition:
    if time_limits.uses_docker(ctx):
        return _start_container(ctx)
    if ctx.instance.rental and images.is_vm(ctx.instance.provider):
        vm.prepare_host(ctx.host, ctx.machine_spec)
    return _arrived(ctx)


def _start_container(ctx: StepContext) -> Transition:
    try:
        login = image_login.read(ctx.runtime, ctx.job.owner, ctx.spec)
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    outcome = vm.poll_container(ctx.host, ctx.machine_spec, ctx.offer, login)
    poll_s = ctx.settings.poll_interval
    if outcome is None:
        return ctx.again(poll_s)
    if not isinstance(outcome, vm.Failure):
        ctx.instance.access = ACCESS.dump_python(ctx.access.inside(outcome), mode="json")
        return _arrived(ctx)
    if outcome.blame != "machine":
        return ctx.end(
            EndReason.INVALID if outcome.blame == "image" else EndReason.TOO_SLOW, outcome.detail
        )
    if outcome.tries < MOST_CONTAINER_TRIES:
        return ctx.again(poll_s * outcome.tries, error=outcome.detail)
    return preemption.end_bad_host(ctx, outcome.detail)


def _arrived(ctx: StepContext) -> Transition:
    return (
        Transition(InstanceState.PROBING)
        if probe.is_needed(ctx)
        else Transition(AllocationState.STAGING, transfer=bool(ctx.job.inputs))
    )
