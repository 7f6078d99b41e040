"""await_ready: wait until the machine answers over SSH, or give up on it."""

from gpusched.lifecycle import limits, probe, sighting
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.turn import MONITOR, PROBE, READY, Next, Turn
from gpusched.providers.base import ProviderError, RateLimited
from gpusched.remote.errors import RemoteError


def await_ready(turn: Turn) -> Next:
    order = turn.order
    if order.stop_reason:
        return turn.end_as_asked()
    waited_s = turn.now() - (order.held_from or order.created_at)
    # Often at first, since some machines are up in seconds; then less, since most take minutes.
    again = Next(READY, min(max(waited_s / 10, 0.25), turn.settings.poll_interval))
    problem = "it is still booting"
    try:
        machine = sighting.sight(turn)
        if machine and (ending := sighting.verdict(turn, machine)):
            return ending
        if machine and machine.access and machine.state != "booting":
            order.host_key = turn.host.connect()
            return _arrived(turn, waited_s)
    except RateLimited as error:
        again, problem = turn.retry(error), str(error)
    except (ProviderError, RemoteError) as error:
        problem = str(error)
        if isinstance(error, ProviderError) or not order.rental:
            again = turn.retry(error)
    if waited_s > limits.boot_timeout_s(turn):
        return sighting.bad_host(turn, f"not up after {waited_s:.0f} s: {problem}", End.BAD_HOST)
    return again


def _arrived(turn: Turn, waited_s: float) -> Next:
    if turn.order.rental:
        turn.remember("boot_s", waited_s)
        turn.note("ready", f"SSH answers after {waited_s:.0f} s")
    return Next(PROBE) if probe.is_needed(turn) else Next(MONITOR, transfer=bool(turn.job.inputs))
