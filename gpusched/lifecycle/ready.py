"""await_ready: wait until the machine answers over SSH, or give up on it."""

from gpusched.lifecycle import limits, probe, sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.turn import MONITOR, PROBE, READY, Next, Turn
from gpusched.providers.base import ProviderError
from gpusched.remote.errors import RemoteError

POLLS_BETWEEN_LOOKS = 3  # while it boots; the listing wakes the order sooner


def await_ready(turn: Turn) -> Next:
    order = turn.order
    if order.stop_reason:
        return turn.end_as_asked()
    waited_s = turn.now() - (order.held_from or order.created_at)
    left_s = limits.boot_timeout_s(turn) - waited_s
    try:
        machine = sighting.sight(turn)
        if machine is None:
            again = turn.retry(f"{order.provider} does not show the machine")
        elif ending := sighting.verdict(turn, machine):
            return ending
        elif machine.state == "booting" and order.rental:
            again = Next(READY, min(POLLS_BETWEEN_LOOKS * turn.settings.poll_interval, left_s))
        elif machine.state == "booting" or machine.access is None:
            again = turn.retry("it has no SSH address yet")
        else:
            order.host_key = turn.host.connect()
            return _arrived(turn, waited_s)
    except ProviderError as error:
        if left_s <= 0:  # no evidence against the host
            detail = f"not known to be up after {waited_s:.0f} s: {error}"
            return turn.end(End.LOST, detail, reachable=False)
        again = turn.retry(error)
    except RemoteError as error:
        again = turn.retry(f"it does not answer yet: {error}")
    if left_s <= 0:
        problem = again.trouble or "it is still booting"
        return sighting.bad_host(turn, f"not up after {waited_s:.0f} s: {problem}")
    return again


def _arrived(turn: Turn, waited_s: float) -> Next:
    if turn.order.rental:
        turn.remember("boot_s", waited_s)
        turn.note("ready", f"SSH answers after {waited_s:.0f} s")
    return Next(PROBE) if probe.is_needed(turn) else Next(MONITOR, transfer=bool(turn.job.inputs))
