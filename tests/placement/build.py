"""Short ways to write offers, jobs and boards."""

from decimal import Decimal

from gpusched.placement.memory import Memory, Observation
from gpusched.placement.offer import Offer
from gpusched.placement.ranking import Ranker
from gpusched.spec import Placement, parse_job

NOW = 2_000_000_000.0
HOUR = 3600
DAY = 24 * HOUR


def offer(id, rent="0.30", **fields):
    usual = {"provider": "vast", "gpu": "RTX 4090", "gpu_count": 1, "host_id": id}
    return Offer(id=id, rent_usd_per_hour=Decimal(rent), **usual | fields)


def slot(id, rent="0", **fields):
    return offer(id, rent, **{"provider": "lab", "rental": False, "gpu": None} | fields)


def job(**fields):
    placement = {name: fields.pop(name) for name in Placement.model_fields if name in fields}
    return parse_job({"command": "train", "max_price": 1, "placement": placement, **fields})


def seen(host, what, value=1, ago=2 * HOUR, subject="", country=None, provider="vast"):
    return Observation(provider, host, country, what, value, NOW - ago, subject)


def ranker(offers, *observations):
    return Ranker(offers, Memory(observations, NOW), ["clore", "vast"], 0.1)


def ranked(offers, spec, *observations):
    return [candidate.offer.id for candidate in ranker(offers, *observations).rank(spec)]
