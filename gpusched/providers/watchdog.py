"""The part of a rental's start script that ends a machine on which no job ever starts."""

import math

from gpusched.remote.environment import watchdog_words


def watchdog_script(label: str, start_within_s: float, self_destruct: str) -> str:
    """POSIX sh that returns at once. Later it repeats `self_destruct` until that succeeds."""
    disarm, is_armed = watchdog_words(label)
    return f"""(
trap '' HUP
{disarm}
sleep {math.ceil(start_within_s)}
{is_armed} || until {self_destruct}
do sleep 15; done
) </dev/null >/dev/null 2>&1 &
"""
