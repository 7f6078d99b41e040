"""await_ready: wait until the machine answers over SSH and runs the image, or give up on it."""

from contextlib import suppress

from gpusched.errors import InputError
from gpusched.lifecycle import time_limits
from gpusched.lifecycle.endings import EndReason
from gpusched.lifecycle.engine import ACCESS, MONITOR, PROBE, READY, StepContext, Transition
from gpusched.lifecycle.instances import image_login, probe, status
from gpusched.placement import images
from gpusched.providers.base import ProviderError
from gpusched.remote import vm
from gpusched.remote.errors import HostKeyChanged, RemoteError

POLLS_BETWEEN_LOOKS = 3  # while it boots; the listing wakes the order sooner
LOOKS_FOR_A_PORT = 4  # ports may be mapped one by one
NO_SSH_PORT = "its host has no public SSH port"
MOST_CONTAINER_TRIES = 5  # Docker and the GPU driver may come up after SSH


def await_ready(ctx: StepContext) -> Transition:
    order = ctx.order
    if order.stop_reason:
        return ctx.end_as_asked()
    waited_s = ctx.now() - (order.held_from or order.created_at)
    has_answered = order.host_key is not None
    left_s = (time_limits.ready_within_s if has_answered else time_limits.boot_timeout_s)(
        ctx
    ) - waited_s
    try:
        machine = status.sight(ctx)
        if machine is None:
            again = ctx.retry(f"{order.provider} does not show the machine")
        elif ending := status.verdict(ctx, machine):
            return ending
        elif machine.state == "booting" and order.rental:
            again = Transition(READY, min(POLLS_BETWEEN_LOOKS * ctx.settings.poll_interval, left_s))
        elif machine.lacks_ssh and not has_answered:
            if order.trouble == NO_SSH_PORT and order.setbacks >= LOOKS_FOR_A_PORT:
                return status.bad_host(ctx, NO_SSH_PORT)
            again = ctx.retry(NO_SSH_PORT)
        elif machine.state == "booting" or machine.access is None:
            again = ctx.retry("it has no SSH address yet")
        else:
            if not has_answered:
                _connect(ctx, waited_s)
            left_s = time_limits.ready_within_s(ctx) - waited_s
            again = _prepare(ctx)
            if again.step != READY:
                return again
    except HostKeyChanged as error:
        return status.bad_host(ctx, str(error))
    except ProviderError as error:
        if left_s <= 0:  # no evidence against the host
            detail = f"not known to be up after {waited_s:.0f} s: {error}"
            return ctx.end(EndReason.LOST, detail, reachable=False)
        again = ctx.retry(error)
    except RemoteError as error:
        if order.rental and order.machine_id and not order.host_key:
            with suppress(ProviderError):  # a worker may have died before it attached the key
                ctx.provider.authorize(order.machine_id, ctx.runtime.ssh_keys[1])
        again = ctx.retry(f"it does not answer yet: {error}")
    if left_s <= 0:
        problem = again.trouble or (
            f"image {ctx.spec.image} is still being pulled; raise GPUSCHED_BOOT_TIMEOUT"
            if order.host_key
            else "it is still booting"
        )
        return status.bad_host(ctx, f"not up after {waited_s:.0f} s: {problem}")
    return again


def _connect(ctx: StepContext, waited_s: float) -> None:
    ctx.order.host_key = ctx.host.connect()
    if ctx.order.rental:
        ctx.remember("boot_s", waited_s)
        ctx.note("ready", f"SSH answers after {waited_s:.0f} s")
    if time_limits.uses_docker(ctx):
        ctx.note("pulling", f"pulling image {ctx.spec.image}")


def _prepare(ctx: StepContext) -> Transition:
    if time_limits.uses_docker(ctx):
        return _start_container(ctx)
    if ctx.order.rental and images.is_vm(ctx.order.provider):
        vm.prepare_host(ctx.host, ctx.spec)
    return _arrived(ctx)


def _start_container(ctx: StepContext) -> Transition:
    try:
        login = image_login.read(ctx.spec)
    except InputError as error:
        return ctx.end(EndReason.INVALID, str(error))
    outcome = vm.poll_container(ctx.host, ctx.spec, ctx.offer, login)
    poll_s = ctx.settings.poll_interval
    if outcome is None:
        return Transition(READY, poll_s)
    if not isinstance(outcome, vm.Failure):
        ctx.order.access = ACCESS.dump_python(ctx.access.inside(outcome), mode="json")
        return _arrived(ctx)
    if outcome.blame != "machine":
        return ctx.end(
            EndReason.INVALID if outcome.blame == "image" else EndReason.TOO_SLOW, outcome.detail
        )
    if outcome.tries < MOST_CONTAINER_TRIES:
        return Transition(READY, poll_s * outcome.tries, trouble=outcome.detail)
    return status.bad_host(ctx, outcome.detail)


def _arrived(ctx: StepContext) -> Transition:
    return (
        Transition(PROBE)
        if probe.is_needed(ctx)
        else Transition(MONITOR, transfer=bool(ctx.job.inputs))
    )
