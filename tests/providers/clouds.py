"""One market in the sandbox, with its adapter."""

from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import requests

from gpusched.plugin.testing import Held, purchase_of
from gpusched.providers import aws
from gpusched.providers.base import OfferQuery, ProviderContext
from gpusched.providers.gcp.adapter import Gcp
from gpusched.sandbox import Sandbox
from gpusched.sandbox.aws_catalogue import REGIONS
from gpusched.sandbox.aws_protocol import secret_of
from tests.support.sandbox import NotingRateLimiter


class Cloud:
    def __init__(self, sandbox, name):
        self.sandbox, self.name = sandbox, name
        self.market = sandbox.market(name)
        self.ledger = sandbox.ledger
        self.pacer = NotingRateLimiter()
        self.provider = self.connect(self.market.account.key)

    def connect(self, key, **options):
        url = self.sandbox.url
        if self.name == "gcp":
            zones = self.sandbox.env("gcp")["GPUSCHED_GCP_ZONES"].split(",")
            image = "projects/images/global/images/family/cuda"
            return Gcp("sandbox", zones, image, url, url, key, self.pacer, 20, **options)
        if self.name == "aws":
            given = {"regions": tuple(REGIONS), "secret_access_key": secret_of(key)} | options
            config = aws.AwsConfig(url=url, access_key_id=key, **given)
            context = ProviderContext(
                name="aws", limiter=self.pacer, timeout_s=20, scan_interval_s=0, home=Path()
            )
            return aws.PLUGIN.adapter(config, context)
        adapter = getattr(
            import_module(f"gpusched.providers.{self.name}.adapter"), self.name.capitalize()
        )
        return adapter(key, url, self.pacer, 20)

    def offers(self, **want):
        return self.provider.offers([OfferQuery(**want)]).offers

    def offer(self, kind="on-demand", **want):
        (offer,) = (offer for offer in self.offers(**want) if offer.kind == kind)
        return offer

    def buy(self, offer=None, **job):
        """The machine as we see it, and as it really is."""
        held = Held.buy(self.provider, purchase_of(offer or self.offer(), **job))
        return held, self.ledger.rentals()[-1]

    def sent(self, operation="create"):
        return self.ledger.calls(self.name, operation)[-1].body


@contextmanager
def simulated(name, folder):
    with Sandbox(folder / "sandbox", markets=[name]) as sandbox:
        yield Cloud(sandbox, name)


def answer_with(monkeypatch, body, status=200, content_type="application/json"):
    """Have every call get these bytes: for recordings, and replies that no sandbox would give."""

    def send(session, request, **options):
        response = requests.Response()
        response.status_code, response._content = status, body
        response.headers["Content-Type"] = content_type
        return response

    monkeypatch.setattr(requests.Session, "send", send)
