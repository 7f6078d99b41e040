"""Prices, dry runs, alerts, costs and orphans."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, Final

import click

from gpusched.cli import display, doctor
from gpusched.cli.common import (
    client,
    dollars,
    file_argument,
    json_option,
    rate,
    report,
    say,
    say_notes,
    span,
    table,
    write_csv,
)
from gpusched.cli.job_flags import Fields, JobCommand

if TYPE_CHECKING:
    from gpusched import results

MOST_CURVES = 6
COST_COLUMNS: Final = ("rent_usd", "disk_usd", "traffic_usd", "fees_usd", "cost_usd", "billed_usd")


def _machine(row: results.Product | results.Offer | results.Alert) -> str:
    return f"{row['gpu_count']}x {row['gpu']}" if row["gpu"] else f"{row['gpu_count']} GPUs"


@click.command()
@click.option("--gpu", help="Only this GPU.")
@click.option(
    "--history", metavar="DURATION", is_flag=False, flag_value="7d", help="Plot past prices (7d)."
)
@json_option
def prices(gpu: str | None, history: str | None, as_json: bool) -> None:
    """List the lowest spot and on-demand rent, and the stock, of each GPU."""

    def show(view: results.Prices) -> None:
        table(
            ("GPU", "PROVIDER", "SPOT", "STOCK", "ON-DEMAND", "STOCK", "SEEN (UTC)"),
            (
                (
                    _machine(row),
                    row["provider"],
                    rate(row["spot_usd_per_hour"]),
                    row["spot_stock"],
                    rate(row["on_demand_usd_per_hour"]),
                    row["on_demand_stock"],
                    row["seen_at"][:16].replace("T", " "),
                )
                for row in view["prices"]
            ),
        )
        if view.get("history"):
            _draw(view["history"])
        say_notes(view["notes"])

    report(client().prices(gpu, history=history), as_json, show)


def _draw(history: list[results.PriceHistory]) -> None:
    import plotext

    now = time.time()
    drawn = sorted(history, key=lambda series: (series["gpu_count"], -len(series["points"])))
    for series, marker in zip(drawn[:MOST_CURVES], "*o+x#@", strict=False):
        ends = [at for at, _ in series["points"][1:]] + [series["seen_until"]]
        label: str | None = f"{_machine(series)}, {series['kind']} on {series['provider']}"
        # One stroke per price, which leaves a gap where there was no stock.
        for (start, price), end in zip(series["points"], ends, strict=True):
            if price is not None:
                hours = [(start - now) / 3600, (max(end, start) - now) / 3600]
                plotext.plot(hours, [price, price], marker=marker, label=label)
                label = None
    plotext.theme("clear")
    plotext.plotsize(shutil.get_terminal_size().columns, 22)
    plotext.xlabel("hours from now")
    plotext.ylabel("USD/h")
    say(plotext.build())
    if len(drawn) > MOST_CURVES:
        say(f"{MOST_CURVES} of {len(drawn)} series are drawn; --json gives them all")


@click.command(cls=JobCommand, epilog="gpusched offers job.toml --max-price 0.50")
@file_argument
@click.option("--top", default=5, type=click.IntRange(0), help="How many offers to explain.")
@json_option
def offers(file: str | None, top: int, as_json: bool, fields: Fields) -> None:
    """Dry run: rank what the providers have now for a job, and buy nothing."""

    def show(view: results.Offers) -> None:
        for place, offer in enumerate(view["admitted"][:top], 1):
            say(
                f"{place}. {offer['provider']} {offer['offer_id']}: {_machine(offer)}, "
                f"{offer['kind']}, {rate(offer['usd_per_hour'])}; "
                f"whole-run score {dollars(offer['estimate']['score_usd'])}"
            )
            display.estimate(offer["estimate"])
            say()
        if plan := view["plan"]:
            sharing = f", {plan['jobs_per_machine']} at a time on each" * (
                plan["jobs_per_machine"] > 1
            )
            say(
                f"{plan['jobs']} jobs would run on {plan['machines']} of {_machine(plan)} at "
                f"{rate(plan['usd_per_hour'])}{sharing}: {plan['why']}"
            )
        say(f"{len(view['admitted'])} admitted, {len(view['rejected'])} refused")
        for reason, count in Counter(o["reason"] for o in view["rejected"]).most_common(top * 2):
            say(f"  {count} refused: {reason}")
        for row in [each for each in view["outlook"] if each["span_s"] >= 1][:top]:
            wait_s = row["typical_wait_s"]
            say(
                f"{_machine(row)}, {row['kind']} on {row['provider']}: the limit was met "
                f"{row['share_met']:.0%} of the last {span(row['span_s'])}; "
                f"likely wait {'longer than that' if wait_s is None else span(wait_s)}"
            )
        say_notes(view["notes"])

    report(client().offers(file, **fields), as_json, show)


@click.group()
def alert() -> None:
    """Manage alerts, which fire when a GPU's price falls to a limit."""


def _alert_table(alerts: list[results.Alert]) -> None:
    table(
        ("ID", "GPU", "KIND", "AT OR UNDER", "FIRED"),
        (
            (a["id"], _machine(a), a["kind"], rate(a["max_price"]), "yes" if a["met"] else "no")
            for a in alerts
        ),
    )


@alert.command("add")
@click.argument("gpu_word", metavar="[GPU]", required=False)
@click.argument("price_word", metavar="[PRICE]", required=False)
@click.option("--gpu", help="The same as GPU.")
@click.option("--max-price", help="The same as PRICE: USD per hour for the machine.")
@click.option("--gpu-count", default=1)
@click.option("--kind", default="any", help="any, spot or on-demand.")
@json_option
def add_alert(
    gpu_word: str | None,
    price_word: str | None,
    gpu: str | None,
    max_price: str | None,
    gpu_count: int,
    kind: str,
    as_json: bool,
) -> None:
    """Add an alert, which fires once each time the price falls to PRICE or below."""
    added = client().add_alert(
        gpu or gpu_word or "", max_price or price_word, gpu_count=gpu_count, kind=kind
    )
    report(added, as_json, lambda view: _alert_table([view]))


@alert.command("list")
@json_option
def list_alerts(as_json: bool) -> None:
    """List the alerts."""
    report(client().alerts(), as_json, lambda view: _alert_table(view["alerts"]))


@alert.command("remove")
@click.argument("id")
@json_option
def remove_alert(id: str, as_json: bool) -> None:
    """Remove an alert."""
    report(client().remove_alert(id), as_json, lambda view: say(f"removed {view['removed'][0]}"))


@click.command()
@click.option("--by", default="job", type=click.Choice(("job", "group", "provider", "user", "day")))
@click.option("--since", metavar="DURATION", help="Only this far back, such as 30d.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def costs(by: str, since: str | None, as_csv: bool, as_json: bool) -> None:
    """Show what was spent, next to the providers' own bills."""

    def show(view: results.Costs) -> None:
        table(
            (by.upper(), "NAME", "ORDERS", "RENT", "DISK", "TRAFFIC", "FEES", "COST", "BILLED"),
            (
                (row["id"], row["name"], row["orders"], *(dollars(row[c]) for c in COST_COLUMNS))
                for row in view["rows"]
            ),
        )
        unbilled = sum(row["unbilled"] for row in view["rows"])
        total = f"total {dollars(view['total_usd'])}{display.by_phase(view['rows'])}"
        say(total + f"; {unbilled} without a bill" * bool(unbilled))

    report(client().costs(by, since=since), as_json, _write_csv if as_csv else show)


def _write_csv(view: results.Costs) -> None:
    columns = ("id", "name", "orders", *COST_COLUMNS, "unbilled", *display.PHASES)
    rows = ([row.get(column) for column in columns] for row in view["rows"])
    write_csv(columns, ([f"{v:.6f}" if isinstance(v, float) else v for v in row] for row in rows))


@click.command()
@click.option("--yes", is_flag=True, help="Terminate those that have our label.")
@json_option
def reap(yes: bool, as_json: bool) -> int:
    """List machines that have our label and no order."""

    def show(view: results.Orphans) -> None:
        if view["orphans"]:
            table(
                ("PROVIDER", "MACHINE", "LABEL", "RATE", "OUTCOME"),
                (
                    (
                        o["provider"],
                        o["machine_id"],
                        o["label"],
                        rate(o["usd_per_hour"]),
                        o["outcome"],
                    )
                    for o in view["orphans"]
                ),
            )
            if not yes:
                say("`gpusched reap --yes` ends those that have a label")
        elif not view["notes"]:
            say("no orphans")
        say_notes(view["notes"])

    reaped = client().reap(yes=yes)
    report(reaped, as_json, show)
    failed = any(orphan["outcome"].startswith("failed") for orphan in reaped["orphans"])
    return int(failed or bool(reaped["notes"]))


@click.command()
@click.argument("files", nargs=-1)
@click.option("--policy", "policies", multiple=True, metavar="NAME", help="Only these policies.")
@click.option("--together", is_flag=True, help="Let jobs use all of a file's traces of one GPU.")
@click.option("--work-hours", "work_h", type=float, help="Each job's run time.")
@click.option("--deadline-hours", "deadline_h", type=float, help="Each job's deadline.")
@click.option("--availability", is_flag=True, help="Replay stored spot stock, not prices.")
@json_option
def backtest(files: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Replay timing policies on trace FILES, or on your own price history."""

    def show(view: results.Backtest) -> None:
        say(f"{view['jobs']} jobs of {view['work_h']:g} h, each due in {view['deadline_h']:g} h")
        table(
            ("POLICY", "MEAN COST", "SAVING", "MISSED DEADLINES"),
            (
                (
                    name,
                    dollars(row["mean_cost_usd"]),
                    f"{row['saving']:.1%}",
                    row["missed_deadlines"],
                )
                for name, row in view["policies"].items()
            ),
        )
        say_notes(view["notes"])

    report(client().backtest(*files, **options), as_json, show)


COMMANDS = (prices, offers, alert, costs, reap, doctor.doctor, backtest)
