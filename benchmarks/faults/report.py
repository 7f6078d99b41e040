"""The stacks' results in words, and the targets that they miss."""

from collections import Counter

from gpusched.settings import MARKETS

MOST_COST_ERROR = 0.01
MOST_ROUNDS = 2
_SUMS = ("booked", "billed", "booked_fees", "billed_fees", "unsigned_error")


def total_cost(results, markets=MARKETS):
    costs = [result["costs"][market] for result in results for market in markets]
    return {name: sum(each[name] for each in costs) for name in _SUMS}


def _error(booked, billed):
    return booked / billed - 1 if billed else float(booked > 0)


def _cost_line(name, cost):
    booked, billed = cost["booked"], cost["billed"]
    without_fees = _error(booked - cost["booked_fees"], billed - cost["billed_fees"])
    return (
        f"  {name:<10} booked ${booked:8.4f}  billed ${billed:8.4f}"
        f"  unsigned error {cost['unsigned_error'] / (billed or 1):.2%}"
        f"  net {_error(booked, billed):+.2%}  net without creation fees {without_fees:+.2%}"
    )


def _outputs_line(results):
    made, lost, with_machine = (
        sum(result[f"outputs_{what}"] for result in results)
        for what in ("made", "lost", "lost_with_machine")
    )
    return f"{lost} of {made} jobs lost outputs that they had made, {with_machine} with the machine"


def _counted(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


def lines(results):
    for stack, result in results.items():
        faults = {kind: sum(hits.values()) for kind, hits in result["faults"].items()}
        yield f"== {stack}: {result['wall_s']} s, with at least {result['cpu_s']} s of CPU"
        yield f"{sum(result['jobs'].values())} jobs: {_counted(result['jobs'])}"
        yield f"{sum(result['rentals'].values())} rentals: {_counted(result['rentals'])}"
        yield f"{sum(faults.values())} faults that hit:"
        for kind, hits in sorted(result["faults"].items()):
            where = f"at {len(hits)} points" if kind == "crash" else f"({_counted(hits)})"
            yield f"  {kind}: {faults[kind]} {where}"
        missed = result["points_not_crashed"]
        named = f": {', '.join(missed)}" if 0 < len(missed) <= 30 else ""
        yield f"{len(missed)} points were reached and never crashed at{named}"
        for name, found in result["violations"].items():
            yield f"{len(found)} {name}" + (f": {'; '.join(found[:3])}" if found else "")
        yield f"{result['bought_as_prices_rose']} machines bought as prices rose, and ended unused"
        yield _outputs_line([result])
        yield (
            f"{result['starts']} commands started: {result['starts_on_used_machines']} on a machine"
            f" that had had one, {result['starts_beside_another']} beside one"
        )
        yield (
            f"{result['sets_of_nodes']} sets of two nodes, {result['sets_bought_in_part']} bought"
            f" in part; a node billed alone for at most {result['longest_alone_s']:.0f} s"
        )
        yield f"{result['deliveries']} machines delivered to the bucket, {result['parked']} parked"
        yield f"{result['reaped']} machines reaped"
        yield f"rounds until a late rental was ended: {_counted(result['late_rounds'])}"
        yield _cost_line("all", total_cost([result]))
    yield "== all stacks"
    yield _outputs_line(results.values())
    for market in MARKETS:
        yield _cost_line(market, total_cost(results.values(), [market]))
    yield _cost_line("all", total_cost(results.values()))


def missed_targets(results):
    broken = Counter()
    for result in results.values():
        broken.update({name: len(found) for name, found in result["violations"].items()})
        rounds = [result["late_rounds"].get(market, MOST_ROUNDS + 1) for market in MARKETS]
        broken["late rentals not ended in two rounds"] += sum(n > MOST_ROUNDS for n in rounds)
    missed = [f"{count} {name}" for name, count in broken.items() if count]
    cost = total_cost(results.values())
    if abs(error := _error(cost["booked"], cost["billed"])) > MOST_COST_ERROR:
        missed.append(f"booked cost is {error:+.2%} off")
    return missed
