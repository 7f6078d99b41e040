"""The part of a rental's start script that ends a machine on which no job ever starts."""

import math

from gpusched.remote.environment import watchdog_words

PARK_TRIES = 60


def watchdog_script(label: str, start_within_s: float, self_destruct: str, park: str = "") -> str:
    """POSIX sh that returns at once. Later it repeats `self_destruct` until that succeeds.

    It tries `park` first on a machine that has started again with a job's results on its disk.
    """
    disarm, is_armed = watchdog_words(label)
    _, parks = watchdog_words(label, "parks")
    parking = f"""tries=0
while ! {is_armed} && {parks} && [ $((tries += 1)) -le {PARK_TRIES} ]; do
{park}
sleep 15; done
"""
    return f"""(
trap '' HUP
{disarm}
sleep {math.ceil(start_within_s)}
{parking if park else ""}{is_armed} || until {self_destruct}
do sleep 15; done
) </dev/null >/dev/null 2>&1 &
"""
