"""Stored history that no test has the time to make by running jobs."""

import secrets
from decimal import Decimal

from prometheus_client.parser import text_string_to_metric_families

from gpusched.billing import booking
from gpusched.store import orders
from tests.support.orders import new_order


def store_order(stack, held_from, held_until=None, rate="1", provider="vast", **columns):
    """An order of a new job; closed and booked if it has `held_until`."""
    job_id, name = stack.add(max_price=5), secrets.token_hex(6)
    step = {"next_run_at": held_from + 10**7} | columns
    instance = dict.fromkeys(("created_at", "held_from", "rent_from"), held_from)
    instance |= {"provider": provider, "kind": "on-demand", "rent_usd_per_hour": Decimal(rate)}
    if held_until:
        instance |= {"state": "terminating", "attempt": {"live": False}}
    elif "state" in columns:
        instance |= step
    else:
        instance |= {"state": "ready", "allocation": {"state": "running"} | step}
    with stack.client._runtime.db.write() as session:
        orders.add(session, [new_order(name, job_id, **instance)])
        if held_until:
            (order,) = orders.lock(session, [name])
            booking.close(session, order, held_until)


def samples(text):
    """Metrics by name without the prefix, followed by the label's value where there is one."""
    return {
        " ".join([sample.name.removeprefix("gpusched_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
