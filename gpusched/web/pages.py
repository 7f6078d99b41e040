"""The dashboard's pages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from werkzeug import Response

from gpusched.billing.budgets import DAY_S, daily_left
from gpusched.errors import InputError, ServiceError
from gpusched.runtime import Runtime
from gpusched.scheduler.offer_cache import is_fresh
from gpusched.services import submit, views
from gpusched.settings import MARKETS
from gpusched.store import Session, coordination, jobs, markets, statistics
from gpusched.store.models import Group, ProviderState
from gpusched.text import printable
from gpusched.web import price_charts, spend
from gpusched.web.charts import Frame
from gpusched.web.formats import usd

blueprint = Blueprint("pages", __name__)

ROWS_A_PAGE, CHARTS_A_PAGE = 50, 6
LINES_SHOWN, LINES_CHARTED = 5, 200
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


@contextmanager
def _reading() -> Iterator[tuple[Runtime, Session, float]]:
    runtime: Runtime = current_app.extensions["gpusched"]
    now = runtime.now()
    with runtime.db.read() as session:
        yield runtime, session, now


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


def _job_list(runtime: Runtime, session: Session, group_id: str | None) -> dict[str, Any]:
    ids = [group_id] if group_id else None
    counts = jobs.counts(session, ids)
    status = _choice("status", list(counts))
    page = _page(ROWS_A_PAGE, counts[status] if status else sum(counts.values()))
    found = jobs.newest(session, ids, [status] if status else (), page.size, page.offset)
    groups = jobs.groups(session, {job.group_id for job in found if job.group_id} - {group_id})
    return {
        "jobs": views.summaries(runtime, session, found),
        "group_names": {group.id: group.name for group in groups},
        "counts": counts,
        "status": status,
        "page": page,
    }


@blueprint.get("/")
def overview() -> str:
    with _reading() as (runtime, session, now):
        lines = statistics.longest_lines(session, LINES_CHARTED)
        heads = views.summaries(runtime, session, [job for job, _ in lines[:LINES_SHOWN]])
        awaited = [each for each in price_charts.machines(session, lines)[:1] if each.waiting]
        return render_template(
            "overview.html",
            **_job_list(runtime, session, None),
            **_money(runtime, session, spend.today(session, now)),
            notes=views.notes(runtime, session),
            workers=len(coordination.workers(session, now)),
            lines=[(head, length) for head, (_, length) in zip(heads, lines, strict=False)],
            charts=[price_charts.chart(session, each, now - DAY_S, now) for each in awaited],
        )


def _money(runtime: Runtime, session: Session, today: dict[str, Decimal]) -> dict[str, Any]:
    return {
        "usd_per_hour": sum(each.usd_per_hour for each in statistics.holdings(session).values()),
        "spent_today": sum(today.values()),
        "budget": runtime.settings.daily_budget_usd,
    }


def _resolve(session: Session, prefix: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", prefix, re.ASCII):
        abort(404, "That is not the id of a job or a group.")
    try:
        return submit.resolve(session, prefix)
    except InputError as error:
        abort(404, str(error))


@blueprint.get("/find")
def find() -> Response:
    with _reading() as (_, session, _):
        target = _resolve(session, request.args.get("id", "").strip())
    return redirect(url_for(".job", id=target))


@blueprint.get("/jobs/<id>")
def job(id: str) -> str:
    """A job or a group, as with `gpusched show`."""
    with _reading() as (runtime, session, now):
        target = _resolve(session, id)
        for group in _group_views(session, now, jobs.groups(session, [target])):
            return render_template("group.html", group=group, **_job_list(runtime, session, target))
        shown = views.show(runtime, session, target)
    return render_template("job.html", job=shown, **_log_tail(runtime, target))


def _log_tail(runtime: Runtime, job_id: str) -> dict[str, Any]:
    try:
        tail = runtime.artifacts.tail_log(job_id, LOG_TAIL_BYTES + 1)
    except ServiceError as error:
        return {"log_trouble": str(error)}
    lines = printable(tail).split("\n")
    is_cut = len(tail) > LOG_TAIL_BYTES
    if is_cut and any(lines[1:]):
        del lines[0]
    # A progress bar redraws its line, of which a terminal would show the last state.
    last_states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return {"log": "\n".join(last_states), "log_is_cut": is_cut}


def _group_views(session: Session, now: float, found: Sequence[Group]) -> list[dict[str, Any]]:
    spent = spend.by_group(session, now, [group.id for group in found]) if found else {}
    counts = statistics.counts_by_group(session, [group.id for group in found]) if found else {}
    return [
        {
            "id": group.id,
            "name": group.name,
            "status": views.overall_status(counts[group.id]),
            "summary": views.counts_in_words(counts[group.id]),
            "spent": spent[group.id],
            "max_cost": group.max_cost,
            "max_running": group.max_running,
            "created_at": group.created_at,
        }
        for group in found
    ]


@blueprint.get("/groups")
def groups() -> str:
    with _reading() as (_, session, now):
        page = _page(ROWS_A_PAGE, statistics.count_groups(session))
        found = statistics.newest_groups(session, page.size, page.offset)
        return render_template("groups.html", groups=_group_views(session, now, found), page=page)


@blueprint.get("/prices")
def prices() -> str:
    span, gpu = _choice("span", list(SPANS)) or "24h", request.args.get("gpu", "")
    with _reading() as (_, session, now):
        known = price_charts.machines(session, statistics.longest_lines(session, LINES_CHARTED))
        found = [each for each in known if gpu in ("", each.gpu)]
        page = _page(CHARTS_A_PAGE, len(found))
        shown = found[page.offset :][: page.size]
        return render_template(
            "prices.html",
            charts=[price_charts.chart(session, each, now - SPANS[span], now) for each in shown],
            gpus=sorted({each.gpu for each in known}),
            gpu=gpu,
            spans=SPANS,
            span=span,
            page=page,
        )


@blueprint.get("/spend")
def spending() -> str:
    with _reading() as (runtime, session, now):
        days = spend.by_day(session, now, SPEND_DAYS)
        money = _money(runtime, session, days[max(days)])
        unreserved = daily_left(runtime, session, now)
    totals = {midnight: sum(sums.values(), Decimal(0)) for midnight, sums in days.items()}
    budgets = [] if money["budget"] is None else [money["budget"]]
    amounts = [Decimal(0), *totals.values(), *budgets]
    frame = Frame.around(SPEND_CHART_WIDTH, min(days), max(days) + DAY_S, amounts)
    return render_template(
        "spend.html",
        **money,
        unreserved=unreserved,
        days=days,
        totals=totals,
        providers=sorted({name for sums in days.values() for name in sums if sums[name]}),
        frame=frame,
        rules=frame.rules([(each, f"{usd(each)} budget", "limit") for each in budgets]),
    )


@blueprint.get("/providers")
def providers() -> str:
    with _reading() as (runtime, session, now):
        orphans = markets.orphans(session)
        halted = {orphan.provider for orphan in orphans if orphan.label}

        def health(state: ProviderState) -> str:
            if state.paused_until > now or state.name in halted:
                return "paused"
            if not is_fresh(state, runtime.settings, now):
                return "failing" if state.scan_note else "stale"
            return "failing" if state.list_note else "healthy"

        states = [state for state in markets.states(session) if state.private_pool is None]
        return render_template(
            "providers.html",
            providers=[(state, health(state)) for state in states],
            holdings=statistics.holdings(session),
            orphans=orphans,
            workers=coordination.workers(session, now),
            notes=views.notes(runtime, session),
            now=now,
        )
