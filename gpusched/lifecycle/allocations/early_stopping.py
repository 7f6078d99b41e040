"""Asks a sweep's run to stop once it is clearly behind the others."""

import math

from gpusched.lifecycle.allocations.metrics import Cursor
from gpusched.lifecycle.context import StepContext
from gpusched.metrics import early_stop
from gpusched.metrics.early_stop import Peer, Scores
from gpusched.store import curves
from gpusched.store.models import Curve
from gpusched.store.states import EndReason

MOST_PEERS = 50
JUDGE_AFTER_GROWTH = 1.03  # reading the peers' curves at every report would load the database


def _scores(curve: Curve, sign: int) -> Scores:
    return [(step, math.inf if value is None else sign * value) for step, value, _ in curve.points]


def review(ctx: StepContext) -> None:
    """After a poll of a running command."""
    spec, attempt = ctx.spec, ctx.attempt
    if not (ctx.curves and spec.early_stop) or attempt.stop_reason or ctx.job.group_id is None:
        return
    own, cursor = ctx.curves.get(spec.goal_metric or ""), Cursor.of(ctx)
    if own is None or own.last_step < (cursor.judged_step or 0) * JUDGE_AFTER_GROWTH:
        return
    cursor.judged_step, sign = own.last_step, spec.goal_sign
    cursor.keep(ctx)
    with ctx.runtime.db.read() as session:
        found = curves.of_peers(session, ctx.job, own.name, own.last_step, MOST_PEERS)
    peers = [Peer(_scores(each, sign), whole) for each, whole in found if each.axis == own.axis]
    if (bar := early_stop.bar_missed(_scores(own, sign), peers)) is None:
        return
    value = "not a number" if own.last_value is None else f"{own.last_value:.4g}"
    why = (
        f"stopped early: {own.name} was {value} at {own.axis} {own.last_step:g}, and other runs"
        f" had reached {sign * bar:.4g}"
    )
    ctx.ask_to_stop(EndReason.STOPPED_EARLY, why)
