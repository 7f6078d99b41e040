"""The routes of machines, prices, costs, alerts and events."""

from typing import Annotated

from fastapi import Query

from gpusched import protocol, results
from gpusched.api.routing import Acting, Name, new_router
from gpusched.services import alerts, costs, events, machines, offers, prices

router = new_router()


@router.get("/machines")
def list_machines(runtime: Acting) -> results.Machines:
    """List the rentals that are up."""
    return machines.list_all(runtime)


@router.delete("/machines/{id}")
def end_machine(runtime: Acting, id: Name) -> results.EndedMachine:
    """End a rental. Its jobs resume on another."""
    return machines.end(runtime, id)


@router.post("/offers")
def find_offers(runtime: Acting, request: protocol.FindOffers) -> results.Offers:
    """Rank the current offers for a job, and buy nothing."""
    return offers.for_request(runtime, request)


@router.get("/prices")
def list_prices(
    runtime: Acting, gpu: str | None = None, history: str | None = None
) -> results.Prices:
    """List the lowest rents. A duration for `history` adds past prices."""
    return prices.report(runtime, gpu, history)


@router.get("/costs")
def list_costs(runtime: Acting, by: str = "job", since: str | None = None) -> results.Costs:
    """Sum what was spent. `since` is a duration back from now."""
    return costs.report(runtime, by, since)


@router.get("/events")
def list_events(
    runtime: Acting, after: Annotated[int | None, Query(ge=0, le=1 << 62)] = None
) -> results.EventPage:
    """List the events after an id. With none, only `settled_id` is given, to begin from."""
    return events.page(runtime, after)


@router.get("/alerts")
def list_alerts(runtime: Acting) -> results.Alerts:
    """List the price alerts."""
    return alerts.list_all(runtime)


@router.post("/alerts")
def add_alert(runtime: Acting, request: protocol.AddAlert) -> results.Alert:
    """Add a price alert."""
    return alerts.add(runtime, request)


@router.delete("/alerts/{id}")
def remove_alert(runtime: Acting, id: Name) -> results.Removed:
    """Remove a price alert."""
    return alerts.remove(runtime, id)
