"""Prints the figures of docs/timing.md as Markdown, and with --chart redraws its chart.

Needs the recorded traces in $GPUSCHED_REFERENCE_DIR/traces. Exits 1 if a requirement is missed.
"""

import argparse
import csv
import gzip
import os
import random
import sys
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from gpusched.backtest import run_files, run_history
from gpusched.backtest.report import PRICE_POLICIES, SPOT_POLICIES
from gpusched.backtest.scene import WITH_MARGIN
from gpusched.placement.timing import Quote, Task, advise

CHART = Path(__file__).parents[1] / "docs/images/backtest.svg"
ONLINE = ["on_demand", "greedy", "uniform_progress", "gpusched"]
SPOT, PRICES = [*SPOT_POLICIES, WITH_MARGIN], [*PRICE_POLICIES, WITH_MARGIN]
PUBLISHED = {"greedy": 104.05, "uniform_progress": 98.12, "optimum": 89.38}
OTHER_JOBS = [(48, 52), (48, 96), (96, 120), (12, 15), (4, 12), (1, 2)]


def column(report, field="mean_cost_usd"):
    return {name: row[field] for name, row in report["policies"].items()}


def missed_by_us(report):
    missed = column(report, "missed_deadlines")
    return missed["gpusched"] + missed[WITH_MARGIN]


def print_table(title, reports, field="mean_cost_usd", style=".2f"):
    names = list(next(iter(reports.values()))["policies"])
    print(f"\n| {title} | {' | '.join(names)} | missed by the last two |")
    print("|---" + "|--:" * (len(names) + 1) + "|")
    for label, report in reports.items():
        values = column(report, field)
        cells = [format(values[name], style) if name in values else "" for name in names]
        missed = missed_by_us(report)
        print(f"| {label} | {' | '.join(cells)} | {missed} of {report['jobs']} |", flush=True)


def lambda_stock(path):
    """When Lambda had any machine of a GPU: real stock from a market that no tuning has seen."""
    polls = defaultdict(dict)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            if row["provider"] == "lambda":
                poll, at = polls[row["gpu"]], datetime.fromisoformat(row["time"]).timestamp()
                poll[at] = 1.0 if row["available"] == "1" else poll.get(at)
    return {gpu: sorted(poll.items()) for gpu, poll in polls.items()}


def live_call_ms():
    """The first call on six markets, each with a week of prices that change every minute."""
    rng, week = random.Random(0), 7 * 86400
    quotes = [
        Quote(str(n), n < 3, 2.0 + n, [(at, 2 + n + rng.random()) for at in range(0, week, 60)])
        for n in range(6)
    ]
    began = time.process_time()
    for checkpointed in (True, False):
        advise(Task(36000, week + 60000, 120, checkpointed, 36000), quotes, None, week, 60)
    return (time.process_time() - began) * 1000


def draw(panels):
    """One bar per policy, from zero, in each (title, values, number format) panel."""
    parts, y = [], 4
    for title, values, style in panels:
        y += 26
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name, value in values.items():
            y += 24
            width = 420 * value / max(values.values())
            colour = "#1a66c2" if name in ("gpusched", WITH_MARGIN) else "#b4bac2"
            parts += [
                f'<text x="135" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="145" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{151 + width:.1f}" y="{y}">{style.format(value)}</text>',
            ]
        y += 14
    CHART.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y}" fill="#1f2328"'
        ' font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", action="store_true", help=f"write docs/images/{CHART.name}")
    parser.add_argument("--other-jobs", action="store_true", help="other lengths and slacks too")
    options = parser.parse_args()
    traces = Path(os.environ.get("GPUSCHED_REFERENCE_DIR", ""), "traces")
    if not traces.is_dir():
        print("Skipped: set GPUSCHED_REFERENCE_DIR to the folder that holds traces/.")
        return 0
    fitted, held_out = aws = [traces / f"availability/aws-{n}.csv" for n in ("2022-10", "2023-02")]

    began = time.process_time()
    run_files(aws, ONLINE)
    cpu_s = time.process_time() - began
    stock = lambda_stock(traces / "prices/runpod-lambda.csv.gz")
    spot = {
        "All 13 AWS traces": (whole := run_files(aws, SPOT)),
        "`aws-2022-10` (fitted on)": run_files([fitted], SPOT),
        "`aws-2023-02` (not fitted on)": run_files([held_out], SPOT),
        "`aws-2023-02`, together": (together := run_files([held_out], SPOT, together=True)),
        "Lambda stock (unseen)": run_history(stock, SPOT, availability=True),
    }
    print_table("USD per job", spot)
    if options.other_jobs:
        others = {
            f"{work} h within {deadline} h": run_files(
                aws, [*ONLINE[1:], WITH_MARGIN], False, work, deadline
            )
            for work, deadline in OTHER_JOBS
        }
        print_table("USD per job", others)
    names = (
        "vast-hourly",
        "vast-verified-hourly",
        "vast-daily-spot",
        "runpod-lambda",
        "multicloud",
    )
    priced = {f"`{name}`": run_files([traces / f"prices/{name}.csv.gz"], PRICES) for name in names}
    print_table("Saving", priced, "saving", ".1%")

    usd, pooled, saving = column(whole), column(together), column(priced["`vast-hourly`"], "saving")
    reports = [*spot.values(), *priced.values()]
    required = {
        "baselines within 1%": all(
            abs(usd[name] / PUBLISHED[name] - 1) < 0.01 for name in PUBLISHED
        ),
        "$95.00 or less": usd["gpusched"] <= 95,
        "no missed deadline": not any(map(missed_by_us, reports)),
        "together, within 10% of the optimum": pooled["gpusched"] <= 1.1 * pooled["optimum"],
        "6% saved on vast-hourly": saving["gpusched"] >= 0.06,
        f"13 traces in under 40 s ({cpu_s:.1f} s of CPU)": cpu_s < 40,
    }
    print()
    for claim, holds in {**required, "the aim of $93.75": usd["gpusched"] <= 93.75}.items():
        print("met:   " if holds else "MISSED:", claim)
    print(f"first live calls on six busy markets: {live_call_ms():.1f} ms")
    if options.chart:
        draw(
            [
                (
                    "Cost of a 48 h job due in 60 h, 13 AWS spot traces (lower is better)",
                    usd,
                    "${:.2f}",
                ),
                (
                    "Saving on an 8 h job due in 48 h, Vast.ai prices (higher is better)",
                    saving,
                    "{:.1%}",
                ),
            ]
        )
    return 0 if all(required.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
