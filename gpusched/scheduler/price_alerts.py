"""Price alerts, which fire once each time the cheapest price comes down to their limit."""

from gpusched.placement import gpus
from gpusched.runtime import Runtime
from gpusched.store import events, markets, prices

RATIONED_PRICE_LIFE_S = 3600


def check(runtime: Runtime) -> None:
    with runtime.db.write() as session:
        alerts, now = prices.alerts(session), runtime.now()
        # A market that fails a scan or two keeps its last price, so an outage is no crossing.
        recent = now - 10 * runtime.settings.scan_interval
        known = prices.series(session) if alerts else []
        # Nor is a pause between rationed searches, though so old a price fires no alert.
        paced = (
            {state.name for state in markets.states(session) if state.searches} if alerts else ()
        )
        long_ago = min(recent, now - RATIONED_PRICE_LIFE_S)
        for alert in alerts:
            watched = [
                each
                for each in known
                if each.seen_at > (long_ago if alert.below and each.provider in paced else recent)
                and each.gpu_count == alert.gpu_count
                and alert.kind in ("any", each.kind)
                and gpus.matches(alert.gpu, each.gpu)
            ]
            priced = [
                (each.usd_per_hour, each) for each in watched if each.usd_per_hour is not None
            ]
            price, best = min(priced, key=lambda pair: pair[0], default=(None, None))
            below = price is not None and price <= alert.max_price
            crossed = watched and below != alert.below and prices.cross(session, alert.id, below)
            if crossed and below and best:
                message = (
                    f"{best.gpu} is ${price:.3f}/h on {best.provider} ({best.kind}), "
                    f"within your alert at ${alert.max_price.normalize():f}"
                )
                events.record(session, now, "alert", message, owner=alert.owner)
