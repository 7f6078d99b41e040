"""The dashboard's pages."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from werkzeug import Response

from gpusched.errors import InputError, ServiceError
from gpusched.runtime import Runtime
from gpusched.services import dashboard, ids, jobs, logs, machines
from gpusched.settings import MARKETS
from gpusched.text import printable
from gpusched.web import price_charts
from gpusched.web.charts import DAY_S, Frame
from gpusched.web.formats import usd

blueprint = Blueprint("pages", __name__)

ROWS_A_PAGE, CHARTS_A_PAGE = 50, 6
LOG_TAIL_BYTES = 64_000
SPEND_DAYS, SPEND_CHART_WIDTH = 14, 1140
SPANS = {"6h": DAY_S / 4, "24h": DAY_S, "7d": 7 * DAY_S, "30d": 30 * DAY_S, "1y": 365 * DAY_S}
_COLOURS = len(MARKETS) + 3


class Page(NamedTuple):
    number: int
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size


def _page(size: int, total: int) -> Page:
    asked = request.args.get("page", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", asked):
        abort(400, "page: give a number from 1")
    return Page(min(int(asked), max(-(-total // size), 1)), size, total)


def _choice(name: str, choices: Sequence[str]) -> str | None:
    if (chosen := request.args.get(name)) not in (None, *choices):
        abort(400, f"{name}: choose from {', '.join(choices)}")
    return chosen


def _runtime() -> Runtime:
    runtime: Runtime = current_app.extensions["gpusched"]
    return runtime


@blueprint.app_template_global()
def this_page(**changes: object) -> str:
    """A link to the same page with other arguments; None drops one."""
    arguments = {**request.args.to_dict(), **changes}
    return "?" + urlencode({name: value for name, value in arguments.items() if value is not None})


@blueprint.app_template_global()
def colour(provider: str) -> str:
    """Each market keeps its colour; pools share the rest."""
    if provider in MARKETS:
        return f"c{MARKETS.index(provider)}"
    return f"c{len(MARKETS) + sum(provider.encode()) % (_COLOURS - len(MARKETS))}"


def _job_list(group_id: str | None) -> dict[str, Any]:
    counts = jobs.counts(_runtime(), [group_id] if group_id else None)
    status = _choice("status", list(counts))
    page = _page(ROWS_A_PAGE, counts[status] if status else sum(counts.values()))
    found, names = dashboard.job_page(_runtime(), group_id, status, page.size, page.offset)
    return {"jobs": found, "group_names": names, "counts": counts, "status": status, "page": page}


def _charts(products: Sequence[dashboard.Machine], span_s: float) -> list[dict[str, Any]]:
    runtime, now = _runtime(), _runtime().now()
    return [
        price_charts.chart(each, dashboard.histories(runtime, each, now - span_s), now)
        for each in products
    ]


@blueprint.get("/")
def overview() -> str:
    found = dashboard.overview(_runtime())
    charts = _charts(found.most_awaited, DAY_S)
    return render_template(
        "overview.html",
        **_job_list(None),
        **found._asdict(),
        **found.money._asdict(),
        charts=charts,
    )


def _resolve(prefix: str) -> str:
    if not 0 < len(prefix) <= 200 or not prefix.isprintable():
        abort(404, "That is not the id or the name of a job or a group.")
    try:
        return ids.find(_runtime(), prefix)
    except InputError as error:
        abort(404, str(error))


@blueprint.get("/find")
def find() -> Response:
    return redirect(url_for(".job", id=_resolve(request.args.get("id", "").strip())))


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    """A job or a group, as with `gpusched show`."""
    runtime, target = _runtime(), _resolve(id)
    if group := dashboard.group(runtime, target):
        return render_template("group.html", group=group, **_job_list(target))
    return render_template("job.html", job=jobs.show(runtime, target), **_log_tail(runtime, target))


def _log_tail(runtime: Runtime, job_id: str) -> dict[str, Any]:
    try:
        tail = logs.tail(runtime, job_id, LOG_TAIL_BYTES + 1)
    except ServiceError as error:
        return {"log_trouble": str(error)}
    lines = printable(tail).split("\n")
    is_cut = len(tail) > LOG_TAIL_BYTES
    if is_cut and any(lines[1:]):
        del lines[0]
    # A progress bar redraws its line, of which a terminal would show the last state.
    last_states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return {"log": "\n".join(last_states), "log_is_cut": is_cut}


@blueprint.get("/groups")
def groups() -> str:
    page = _page(ROWS_A_PAGE, dashboard.count_groups(_runtime()))
    found = dashboard.group_page(_runtime(), page.size, page.offset)
    return render_template("groups.html", groups=found, page=page)


@blueprint.get("/machines")
def machine_list() -> str:
    listed = machines.list_all(_runtime())
    page = _page(ROWS_A_PAGE, len(found := listed["machines"]))
    rate = sum(each["usd_per_hour"] for each in found)
    shown = found[page.offset :][: page.size]
    return render_template(
        "machines.html", machines=shown, notes=listed["notes"], rate=rate, page=page
    )


@blueprint.get("/prices")
def prices() -> str:
    span, gpu = _choice("span", list(SPANS)) or "24h", request.args.get("gpu", "")
    known = dashboard.machines(_runtime())
    found = [each for each in known if gpu in ("", each.gpu)]
    page = _page(CHARTS_A_PAGE, len(found))
    return render_template(
        "prices.html",
        charts=_charts(found[page.offset :][: page.size], SPANS[span]),
        gpus=sorted({each.gpu for each in known}),
        gpu=gpu,
        spans=SPANS,
        span=span,
        page=page,
    )


@blueprint.get("/spend")
def spending() -> str:
    days, money, unreserved = dashboard.spending(_runtime(), SPEND_DAYS)
    totals = {midnight: sum(sums.values(), Decimal(0)) for midnight, sums in days.items()}
    budgets = [] if money.budget is None else [money.budget]
    amounts = [Decimal(0), *totals.values(), *budgets]
    frame = Frame.around(SPEND_CHART_WIDTH, min(days), max(days) + DAY_S, amounts)
    return render_template(
        "spend.html",
        **money._asdict(),
        unreserved=unreserved,
        days=days,
        totals=totals,
        providers=sorted({name for sums in days.values() for name in sums if sums[name]}),
        frame=frame,
        rules=frame.rules([(each, f"{usd(each)} budget", "limit") for each in budgets]),
    )


@blueprint.get("/providers")
def providers() -> str:
    return render_template("providers.html", **dashboard.providers(_runtime())._asdict())
