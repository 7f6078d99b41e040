"""Compare one worker with four, when every provider call takes 2 s."""

from benchmarks.scale.rig import Figure, exactly, installation, timed
from gpusched.sandbox import machines

SIZES = {"each": 48}  # orders for each worker
CALL_S = 2


def run(each):
    machines.EAGER_MACHINES = 0  # nobody logs in, so no machine starts a process
    rates = {}
    for count in (1, 4):
        orders = each * count
        with installation(max_concurrent_jobs=orders, threads=16) as rig:
            rig.market.add("0.30", stock=orders)
            rig.start(count, simulated=True)
            rig.wait("SELECT count(*) FROM providers WHERE offer_count > 0", 1)
            rig.market.fail("*", "delay", times=None, seconds=CALL_S)
            group = rig.sweep("sleep 0", orders)["id"]
            seconds = timed(rig.wait, "SELECT count(*) FROM jobs WHERE finished_at > 0", orders)
            rates[count] = orders / seconds
            yield Figure(f"{count} x 16 threads", f"{rates[count]:.2f} orders a second")
            yield exactly("completed", rig.client.status(group)["counts"]["completed"], orders)
    gain = rates[4] / rates[1]
    yield Figure("4 workers against 1", f"{gain:.2f} times", "at least 3", gain >= 3)
