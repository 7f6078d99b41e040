"""Decisions about a running rental: its provider's timer, its bid, and whether to move."""

from contextlib import suppress

from gpusched.lifecycle import deadlines, limits, meter
from gpusched.lifecycle.endings import End
from gpusched.lifecycle.shelf import Stock
from gpusched.lifecycle.turn import Turn
from gpusched.market import bids
from gpusched.providers.base import ProviderError
from gpusched.store import markets, orders


def is_wanted(turn: Turn) -> bool:
    return turn.order.rental and (turn.offer.biddable or turn.spec.deadline is not None)


def review(turn: Turn) -> None:
    order = turn.order
    with suppress(ProviderError):
        _extend_timer(turn)
    if not is_wanted(turn) or turn.now() - order.reviewed_at < turn.settings.scan_interval * 0.9:
        return
    order.reviewed_at = turn.now()
    with turn.runtime.db.read() as session:
        stock = turn.runtime.shelf.stock(session, markets.states(session))
    if turn.offer.biddable:
        with suppress(ProviderError):
            _defend_bid(turn, stock)
    if turn.spec.deadline is not None and (why := deadlines.reason_to_move(turn, stock)):
        with turn.commit() as session:
            if order.stop_reason is None:
                orders.ask_to_stop(session, [order.id], End.MOVED, why, turn.now())


def _extend_timer(turn: Turn) -> None:
    order, now = turn.order, turn.now()
    if order.timer_at is None or order.machine_id is None or not turn.provider.timer_extends:
        return
    within_s = limits.end_within_s(turn, extendable=True)
    if within_s is not None and now + within_s > order.timer_at + turn.settings.dead_man_grace / 4:
        turn.provider.extend(order.machine_id, within_s)
        order.timer_at = now + within_s


def _defend_bid(turn: Turn, stock: Stock) -> None:
    order, machine_id = turn.order, turn.order.machine_id or ""
    rival = turn.provider.rival_bid(turn.offer, machine_id)
    if rival is None:
        return
    ceiling = stock.board.rent_ceiling(turn.spec, turn.offer)
    raised = bids.raised_rent(order.rent_usd_per_hour, rival, ceiling, turn.settings.bid_margin)
    if raised is not None:
        meter.change_rent(order, turn.provider.raise_bid(machine_id, raised), turn.now())
        turn.note("bid", f"a rival bids ${rival:.3f}/h; ours is now ${order.usd_per_hour:.3f}/h")
