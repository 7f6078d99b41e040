"""await_ready: wait until the machine answers over SSH and runs the image, or give up on it."""

from contextlib import suppress

from gpusched.errors import InputError
from gpusched.lifecycle import image_login, limits, probe, sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.turn import ACCESS, MONITOR, PROBE, READY, Next, Turn
from gpusched.market import images
from gpusched.providers.base import ProviderError
from gpusched.remote import vm
from gpusched.remote.errors import HostKeyChanged, RemoteError

POLLS_BETWEEN_LOOKS = 3  # while it boots; the listing wakes the order sooner
LOOKS_FOR_A_PORT = 4  # ports may be mapped one by one
NO_SSH_PORT = "its host has no public SSH port"
MOST_CONTAINER_TRIES = 5  # Docker and the GPU driver may come up after SSH


def await_ready(turn: Turn) -> Next:
    order = turn.order
    if order.stop_reason:
        return turn.end_as_asked()
    waited_s = turn.now() - (order.held_from or order.created_at)
    has_answered = order.host_key is not None
    left_s = (limits.ready_within_s if has_answered else limits.boot_timeout_s)(turn) - waited_s
    try:
        machine = sighting.sight(turn)
        if machine is None:
            again = turn.retry(f"{order.provider} does not show the machine")
        elif ending := sighting.verdict(turn, machine):
            return ending
        elif machine.state == "booting" and order.rental:
            again = Next(READY, min(POLLS_BETWEEN_LOOKS * turn.settings.poll_interval, left_s))
        elif machine.lacks_ssh and not has_answered:
            if order.trouble == NO_SSH_PORT and order.setbacks >= LOOKS_FOR_A_PORT:
                return sighting.bad_host(turn, NO_SSH_PORT)
            again = turn.retry(NO_SSH_PORT)
        elif machine.state == "booting" or machine.access is None:
            again = turn.retry("it has no SSH address yet")
        else:
            if not has_answered:
                _connect(turn, waited_s)
            left_s = limits.ready_within_s(turn) - waited_s
            again = _prepare(turn)
            if again.step != READY:
                return again
    except HostKeyChanged as error:
        return sighting.bad_host(turn, str(error))
    except ProviderError as error:
        if left_s <= 0:  # no evidence against the host
            detail = f"not known to be up after {waited_s:.0f} s: {error}"
            return turn.end(End.LOST, detail, reachable=False)
        again = turn.retry(error)
    except RemoteError as error:
        if order.rental and order.machine_id and not order.host_key:
            with suppress(ProviderError):  # a worker may have died before it attached the key
                turn.provider.authorize(order.machine_id, turn.runtime.ssh_keys[1])
        again = turn.retry(f"it does not answer yet: {error}")
    if left_s <= 0:
        problem = again.trouble or (
            f"image {turn.spec.image} is still being pulled; raise GPUSCHED_BOOT_TIMEOUT"
            if order.host_key
            else "it is still booting"
        )
        return sighting.bad_host(turn, f"not up after {waited_s:.0f} s: {problem}")
    return again


def _connect(turn: Turn, waited_s: float) -> None:
    turn.order.host_key = turn.host.connect()
    if turn.order.rental:
        turn.remember("boot_s", waited_s)
        turn.note("ready", f"SSH answers after {waited_s:.0f} s")
    if limits.uses_docker(turn):
        turn.note("pulling", f"pulling image {turn.spec.image}")


def _prepare(turn: Turn) -> Next:
    if limits.uses_docker(turn):
        return _start_container(turn)
    if turn.order.rental and turn.order.provider in images.VM_MARKETS:
        vm.prepare_host(turn.host, turn.spec)
    return _arrived(turn)


def _start_container(turn: Turn) -> Next:
    try:
        login = image_login.read(turn.spec)
    except InputError as error:
        return turn.end(End.INVALID, str(error))
    outcome = vm.poll_container(turn.host, turn.spec, turn.offer, login)
    poll_s = turn.settings.poll_interval
    if outcome is None:
        return Next(READY, poll_s)
    if not isinstance(outcome, vm.Failure):
        turn.order.access = ACCESS.dump_python(turn.access.inside(outcome), mode="json")
        return _arrived(turn)
    if outcome.blame != "machine":
        return turn.end(End.INVALID if outcome.blame == "image" else End.TOO_SLOW, outcome.detail)
    if outcome.tries < MOST_CONTAINER_TRIES:
        return Next(READY, poll_s * outcome.tries, trouble=outcome.detail)
    return sighting.bad_host(turn, outcome.detail)


def _arrived(turn: Turn) -> Next:
    return Next(PROBE) if probe.is_needed(turn) else Next(MONITOR, transfer=bool(turn.job.inputs))
