"""Jobs, receipts and estimates as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, cast

from gpusched.cli.common import dollars, rate, say, span, table
from gpusched.wording import gpu_use_in_words, metric_of

if TYPE_CHECKING:
    from gpusched import results


PHASES: Final = ("boot_usd", "setup_usd", "compute_usd", "idle_usd")


def limits_line(added: results.Added) -> str:
    limits = added["limits"]
    runtime = span(limits["max_runtime_s"]) if limits["max_runtime_s"] else "none"
    prices = {"max_price": limits["max_price"], "max_price_per_gpu": limits["max_price_per_gpu"]}
    parts = [
        *([f"{name} ${usd:g}/h" for name, usd in prices.items() if usd] or ["pools only"]),
        f"max_cost {dollars(limits['max_cost']) or 'none'}",
        f"max_runtime {runtime}",
    ]
    if limits["group_max_cost"] is not None:
        parts.append(f"group_max_cost {dollars(limits['group_max_cost'])}")
    count = len(added["jobs"])
    what = added["jobs"][0]["name"] if added["id"] == added["jobs"][0]["id"] else f"{count} jobs"
    return f"queued {added['id']} ({what}): {', '.join(parts)}"


def job_table(jobs: Sequence[results.JobSummary | results.Details]) -> None:

    uses = [gpu_use_in_words(cast("results.GpuUse | None", job.get("gpu_use"))) for job in jobs]
    shown = slice(any(uses))  # the column is left out while it would be empty
    owned = slice(len({job["owner"] for job in jobs}) > 1)  # and this one while they have one owner
    table(
        ("ID", "NAME", *["OWNER"][owned], "STATUS", "COST", *["GPU USE"][shown], "REASON"),
        (
            (
                j["id"],
                j["name"],
                *[j["owner"]][owned],
                j["status"],
                dollars(j["cost_usd"]),
                *[use][shown],
                j["reason"],
            )
            for j, use in zip(jobs, uses, strict=True)
        ),
    )


def number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"


def best_run(view: results.Results) -> str | None:
    if not view["best"]:
        return None
    best, name = view["jobs"][0], metric_of(view["goal"])
    return f"best run: {best['name']} ({best['id']}), with {name} {number(best['metrics'][name])}"


def receipt(job: results.Details) -> None:
    say(f"{job['name']} ({job['id']}) {job['status']}: {job['reason']}")
    if "jobs" in job:
        job_table(job["jobs"])
    elif job["orders"]:
        headings = ("PROVIDER", "OFFER", "GPU", "KIND", "RATE", "HELD", "END", "COST", "BILLED")
        nodes = slice(any(order["node"] for order in job["orders"]))
        rows = ((*[order["node"]][nodes], *_order_row(order)) for order in job["orders"])
        table((*["NODE"][nodes], *headings), rows)
    say(f"total {dollars(job['cost_usd'])}{by_phase(job['orders'])}")
    sampled = [order for order in job["orders"] if order["gpu_idle_s"] is not None]
    if held_s := sum(order["held_s"] for order in sampled if order["cost_usd"]):
        idle_s = sum(order["gpu_idle_s"] or 0 for order in sampled if order["cost_usd"])
        say(f"the GPU was idle for {idle_s / held_s:.0%} of the paid time ({span(idle_s)})")
    if "jobs" not in job and job["metrics"]:
        say("metrics: " + ", ".join(f"{k} {number(v)}" for k, v in job["metrics"].items()))
    for warning in job["warnings"]:
        say(f"warning: {warning}")


def by_phase(costs: Sequence[results.Cost]) -> str:
    sums = {name.removesuffix("_usd"): sum(each[name] for each in costs) for name in PHASES}
    parts = [f"{name} {dollars(usd)}" for name, usd in sums.items() if usd]
    return f" ({', '.join(parts)})" if parts else ""


def _order_row(order: results.Order) -> tuple[object, ...]:
    return (
        order["provider"],
        order["offer_id"],
        order["gpu"],
        order["kind"],
        rate(order["usd_per_hour"]),
        span(order["held_s"]),
        order["end_reason"] or order["step"],
        dollars(order["cost_usd"]),
        dollars(order["billed_usd"]),
    )


def estimate(record: results.Estimate) -> None:
    table(
        ("PART", "TIME", "COST", "SOURCE"),
        (
            (part["name"], span(part["seconds"]), dollars(part["usd"]), part["source"])
            for part in record["parts"]
        ),
    )
    if record.get("rtt_ms") is not None:
        say(f"round trip {record['rtt_ms']:.0f} ms ({record['rtt_source']})")


def details(job: results.Details) -> None:
    receipt(job)
    if "jobs" in job:
        return
    if save := job["last_save"]:
        say(f"the checkpoint holds {save['name']}, saved at {_clock(save['saved_at'])} UTC")
    if job["work_at_risk_s"] is not None:
        say(f"a preemption now would lose {span(job['work_at_risk_s'])} of work")
    for port, address in job["ports"].items():
        say(f"port {port} is open at {address}")
    for order in (each for each in job["orders"] if not each["node"]):
        placement = order["placement"]
        if "parts" in placement:
            score = dollars(placement["score_usd"])
            say(f"\n{order['provider']} {order['offer_id']} won with a whole-run score of {score}")
            estimate(placement)
            for rival in placement["rivals"]:
                say(
                    f"also admitted: {rival['provider']} {rival['offer_id']}, {rival['kind']}, "
                    f"{rate(rival['usd_per_hour'])}, score {dollars(rival['score_usd'])}"
                )
    if job["events"]:
        say()
        table(
            ("TIME (UTC)", "EVENT", "MESSAGE"),
            ((_clock(e["at"]), e["kind"], e["message"]) for e in job["events"]),
        )


def _clock(moment: str) -> str:
    return moment[:19].replace("T", " ")
