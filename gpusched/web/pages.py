"""The dashboard's pages."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

from flask import Blueprint, abort, g, redirect, render_template, request, url_for
from werkzeug import Response

from gpusched.errors import InputError
from gpusched.services import dashboard, ids, jobs, machines
from gpusched.settings import MARKETS
from gpusched.text import plain
from gpusched.web import job_parts, price_charts
from gpusched.web.arguments import ROWS_A_PAGE, choice, current_runtime, page_of, words
from gpusched.web.charts import DAY_S, Frame
from gpusched.web.formats import usd

blueprint = Blueprint("pages", __name__)

CHARTS_A_PAGE = 6
SPEND_DAYS = 14
SPANS = {"6h": DAY_S / 4, "24h": DAY_S, "7d": 7 * DAY_S, "30d": 30 * DAY_S, "1y": 365 * DAY_S}
_COLOURS = len(MARKETS) + 3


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


@blueprint.app_template_global()
def alarms() -> Sequence[dashboard.Alarm]:
    """Every page begins with these, unless the login or the database has failed."""
    if "alarms" not in g:
        return []
    found: Sequence[dashboard.Alarm] = g.alarms
    return found


@blueprint.before_request
def find_alarms() -> None:
    found, has_hints = dashboard.current_alarms(current_runtime()), request.path == "/providers"
    g.alarms = [each for each in found if has_hints or not each.is_hint]


def _job_list(group_id: str | None) -> dict[str, Any]:
    runtime, search = current_runtime(), words("name")
    counts = dashboard.job_counts(runtime, group_id, search)
    status = choice("status", list(counts))
    page = page_of(ROWS_A_PAGE, counts[status] if status else sum(counts.values()))
    found, names = dashboard.job_page(runtime, group_id, status, search, page.size, page.offset)
    listed = {"jobs": found, "group_names": names, "counts": counts}
    return listed | {"status": status, "search": search, "page": page}


def _charts(products: Sequence[dashboard.Machine], span_s: float) -> list[dict[str, Any]]:
    runtime, now = current_runtime(), current_runtime().now()
    life_s = dashboard.price_life_s(runtime.settings)
    return [
        price_charts.chart(each, dashboard.histories(runtime, each, now - span_s), now, life_s)
        for each in products
    ]


@blueprint.get("/")
def overview() -> str:
    found = dashboard.overview(current_runtime())
    charts = _charts(found.most_awaited, DAY_S)
    return render_template(
        "overview.html",
        **_job_list(None),
        **found._asdict(),
        **found.money._asdict(),
        totals=jobs.counts(current_runtime(), None),
        charts=charts,
    )


def _resolve(prefix: str) -> str:
    if not 0 < len(prefix) <= 200 or not prefix.isprintable():
        abort(404, "That is not the id or the name of a job or a group.")
    try:
        return ids.find(current_runtime(), prefix)
    except InputError as error:
        abort(404, str(error))


@blueprint.get("/find")
def find() -> Response:
    """Opens what an id or a whole name stands for, or else lists the jobs with it in their name."""
    runtime, typed = current_runtime(), words("id")
    named = sum(dashboard.job_counts(runtime, None, typed).values()) if typed else 0
    try:
        return redirect(url_for(".job", id=ids.find(runtime, typed)))
    except InputError as error:
        if not named:
            abort(404, str(error))
    return redirect(url_for(".overview", name=typed))


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    """A job or a group, as with `gpusched show`."""
    runtime, target = current_runtime(), _resolve(id)
    if group := dashboard.group(runtime, target):
        results = job_parts.results(runtime, target)
        shown = {"group": group, "totals": jobs.counts(runtime, [target])}
        return render_template("group.html", **shown, **_job_list(target), **results)
    found = jobs.show(runtime, target)
    assert "events" in found
    return render_template(
        "job.html",
        job=found,
        warnings=[w for w in found["warnings"] if not any(w in each.text for each in alarms())],
        curve_charts=job_parts.job_curves(runtime, found),
        **job_parts.timeline(found["events"]),
        **job_parts.log_tail(runtime, found),
    )


@blueprint.get("/groups")
def groups() -> str:
    page = page_of(ROWS_A_PAGE, dashboard.count_groups(current_runtime()))
    found = dashboard.group_page(current_runtime(), page.size, page.offset)
    return render_template("groups.html", groups=found, page=page)


@blueprint.get("/machines")
def machine_list() -> str:
    listed = machines.list_all(current_runtime())
    page = page_of(ROWS_A_PAGE, len(found := listed["machines"]))
    rate = sum(each["usd_per_hour"] for each in found)
    shown = found[page.offset :][: page.size]
    return render_template("machines.html", machines=shown, rate=rate, page=page)


@blueprint.get("/prices")
def prices() -> str:
    span, gpu = choice("span", list(SPANS)) or "24h", plain(request.args.get("gpu", "")[:200])
    known = dashboard.machines(current_runtime())
    found = dashboard.of_gpu(known, gpu) if gpu else known
    page = page_of(CHARTS_A_PAGE, len(found))
    return render_template(
        "prices.html",
        charts=_charts(found[page.offset :][: page.size], SPANS[span]),
        gpus=sorted({each.gpu for each in known}),
        gpu=gpu,
        chosen={each.gpu for each in found},
        spans=SPANS,
        span=span,
        page=page,
    )


@blueprint.get("/spend")
def spending() -> str:
    days, money, unreserved = dashboard.spending(current_runtime(), SPEND_DAYS)
    totals = {midnight: sum(sums.values(), Decimal(0)) for midnight, sums in days.items()}
    budgets = [] if money.budget is None else [money.budget]
    amounts = [Decimal(0), *totals.values(), *budgets]
    frame = Frame.around(min(days), max(days) + DAY_S, amounts)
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
    return render_template("providers.html", **dashboard.providers(current_runtime())._asdict())
