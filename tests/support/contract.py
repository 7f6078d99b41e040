"""What every provider must do, markets and pools alike.

Subclass ProviderContract and give it a `venue` fixture that returns a Venue with a free offer.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal

import psutil
import pytest

from gpusched.artifacts.store import Artifacts
from gpusched.providers.base import OfferQuery, Provider, ProviderError, Purchase
from gpusched.remote import identity as identities
from gpusched.remote.host import Host
from gpusched.remote.run import Run
from gpusched.spec import parse_job
from tests.support.waiting import until

PRIVATE_KEY, PUBLIC_KEY = identities.generate()


@dataclass
class Venue:
    provider: Provider
    job: dict = field(default_factory=dict)  # job fields that this provider needs
    holds: Callable[[], int] | None = None  # machines really held, known without the provider


def purchase_of(offer, *, label=None, start_within_s=600, end_within_s=3600, **job):
    return Purchase(
        label=label or f"gs-{secrets.token_hex(6)}",
        offer=offer,
        spec=parse_job({"command": "true", **job}),
        rent_usd_per_hour=offer.rent_usd_per_hour,
        public_key=PUBLIC_KEY,
        start_within_s=start_within_s,
        end_within_s=end_within_s,
    )


@dataclass
class Held:
    """One machine, taken through the same calls as the lifecycle makes."""

    provider: Provider
    purchase: Purchase
    id: str
    described: object = None  # by the reply to create

    @classmethod
    def buy(cls, provider, purchase):
        created = provider.create(purchase)
        assert created.unusable is None

        def find():
            for machine in provider.machines():
                same_offer = not provider.labels and machine.offer_id == purchase.offer.id
                if machine.label == purchase.label or same_offer:
                    return machine.id

        machine_id = created.machine_id or until(find, what="the machine to be listed")
        return cls(provider, purchase, machine_id, created.machine)

    def now(self):
        return self.provider.machine(self.id)

    def reachable(self):
        def with_access():
            return next((m for m in (self.described, self.now()) if m and m.access), None)

        return until(with_access, what="a way in")

    def host(self, folder):
        access = self.reachable().access
        identity = identities.Identity(PRIVATE_KEY, folder / "identity")
        host_key = Host(access, self.purchase.label, identity, None).connect()
        return Host(access, self.purchase.label, identity, host_key)

    def end(self):
        def gone():
            return (machine := self.now()) is None or machine.state == "gone"

        if not self.provider.terminate(self.id):
            until(gone, what="the machine to go")


def start(host, folder, command, **fields):
    run = Run(command=command, **{"limit_s": 120, "stop_grace_s": 1, **fields})
    host.stage(run, Artifacts(str(folder / "artifacts"), 10**7), None, None)
    host.start()


def finish(host):
    def over():
        look = host.poll(0)
        return look if look.phase in ("exited", "lost") else None

    return until(over, what="the command to exit")


class ProviderContract:
    @pytest.fixture
    def offer(self, venue):
        return venue.provider.offers([OfferQuery(gpu_count=venue.job.get("gpu_count", 1))]).offers[
            0
        ]

    @pytest.fixture
    def held(self, venue, offer):
        held = Held.buy(venue.provider, purchase_of(venue.provider.quote(offer), **venue.job))
        yield held
        with suppress(ProviderError):
            venue.provider.terminate(held.id)

    def test_offers_are_in_common_units(self, venue):
        provider = venue.provider
        scan = provider.offers([OfferQuery(gpu_count=venue.job.get("gpu_count", 1))])
        assert scan.offers
        assert len({offer.key for offer in scan.offers}) == len(scan.offers)
        for offer in scan.offers:
            assert (offer.provider, offer.rental) == (provider.name, provider.rents)
            assert isinstance(offer.rent_usd_per_hour, Decimal)
            assert offer.rent_usd_per_hour > 0 or not provider.rents
            assert offer.country is None or (len(offer.country) == 2 and offer.country.isupper())
            assert all(isinstance(value, str) for value in offer.details.values())

    def test_looking_takes_nothing_and_a_quote_agrees(self, venue, offer):
        quoted = venue.provider.quote(offer)
        assert (quoted.key, quoted.rent_usd_per_hour) == (offer.key, offer.rent_usd_per_hour)
        assert venue.provider.machines() == []
        assert venue.holds is None or venue.holds() == 0

    def test_a_machine_is_listed_from_create_to_terminate(self, venue, held):
        provider = venue.provider
        assert held.reachable().id == held.id
        assert venue.holds is None or venue.holds() == 1
        if provider.lists:
            (listed,) = provider.machines()
            assert listed.id == held.id
            assert listed.state in ("booting", "queued", "running")
            assert not provider.labels or listed.label == held.purchase.label
        held.end()
        until(lambda: all(m.state == "gone" for m in provider.machines()), what="an empty listing")
        until(lambda: venue.holds is None or venue.holds() == 0, what="nothing to be held")

    def test_terminate_can_be_repeated(self, held):
        held.end()
        held.end()
        assert (machine := held.now()) is None or machine.state == "gone"

    def test_a_command_runs_once_with_its_environment(self, held, tmp_path):
        host = held.host(tmp_path)
        tally = tmp_path / "tally"
        command = f'echo ran >> {tally}; printf "%s\\n" "$WORDS"; exit 7'
        start(host, tmp_path, command, env={"WORDS": "it's $(here)"})
        host.start()
        look = finish(host)
        assert (look.phase, look.exit_code) == ("exited", 7)
        assert b"it's $(here)\n" in look.log
        assert tally.read_text() == "ran\n"

    def test_terminate_ends_a_running_command(self, held, tmp_path):
        pid_file = tmp_path / "pid"
        start(held.host(tmp_path), tmp_path, f"echo $$ > {pid_file}; exec sleep 100")
        pid = int(until(lambda: pid_file.exists() and pid_file.read_text().strip(), what="a start"))
        assert _alive(pid)
        held.end()
        until(lambda: not _alive(pid), what="the command to die")


def _alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
