"""Stored history that no test has the time to make by running jobs."""

import secrets
from decimal import Decimal

from prometheus_client.parser import text_string_to_metric_families

from gpusched.billing import metering
from gpusched.store.models import Order


def store_order(stack, held_from, held_until=None, rate="1", provider="vast", **columns):
    """An order of a new job; closed and booked if it has `held_until`."""
    job_id, name = stack.add(max_price=5), secrets.token_hex(6)
    order = Order(
        **{"next_run_at": held_from + 10**7, "step": "monitor_order", **columns},
        **dict.fromkeys(("id", "label", "offer_id"), name),
        **dict.fromkeys(("created_at", "held_from", "rent_from"), held_from),
        **dict.fromkeys(("disk_usd_per_hour", "earlier_rent_usd", "reserved_usd"), Decimal(0)),
        job_id=job_id,
        attempt=1,
        provider=provider,
        rental=True,
        offer={},
        kind="on-demand",
        placement={},
        rent_usd_per_hour=Decimal(rate),
        bytes_in=0,
        bytes_out=0,
        live=held_until is None,
    )
    if held_until:
        metering.book(order, held_until)
    with stack.client._runtime.db.write() as session:
        session.add(order)


def samples(text):
    """Metrics by name without the prefix, followed by the label's value where there is one."""
    return {
        " ".join([sample.name.removeprefix("gpusched_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
