"""The pytest tests that every provider must pass. The names in `__all__` are public.

They create machines and run commands on them, so point the adapter at a fake of its service whose
machines are processes on this host.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import pytest

from gpusched.artifacts.store import Artifacts
from gpusched.discovery.plugins import Plugin
from gpusched.placement.offer import Offer
from gpusched.providers.base import Machine, OfferQuery, Provider, ProviderError, Purchase
from gpusched.remote import identity as identities
from gpusched.remote.host import Host, Run, RunStatus
from gpusched.spec import parse_job

__all__ = ["ProviderContract", "Subject", "open_adapter"]

T = TypeVar("T")
PRIVATE_KEY, PUBLIC_KEY = identities.generate()


@dataclass
class Subject:
    """The provider under test. It must have a free offer and no machines."""

    provider: Provider
    job: dict[str, Any] = field(default_factory=dict)  # job fields that this provider needs
    count_machines: Callable[[], int] | None = None  # asks the fake service, not the adapter


def open_adapter(plugin: Plugin, **config: Any) -> Provider:
    """The adapter as a worker would open it, with no rate limits."""
    from gpusched.providers import registry  # which loads every plugin, the caller's included

    return registry.open_adapter(plugin, plugin.name, plugin.config(**config))


def _until(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return value


def purchase_of(
    offer: Offer,
    *,
    label: str | None = None,
    start_within_s: float = 600,
    end_within_s: float | None = 3600,
    **job: Any,
) -> Purchase:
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
    described: Machine | None = None  # by the reply to create

    @classmethod
    def buy(cls, provider: Provider, purchase: Purchase) -> Self:
        created = provider.create(purchase)
        assert created.unusable is None

        def is_ours(machine: Machine) -> bool:
            if provider.capabilities.labels_machines:
                return machine.label == purchase.label
            return machine.offer_id == purchase.offer.id

        machine_id = created.machine_id or _until(
            lambda: next((m.id for m in provider.machines() if is_ours(m)), None), "a listing"
        )
        return cls(provider, purchase, machine_id, created.machine)

    def now(self) -> Machine | None:
        return self.provider.machine(self.id)

    def is_gone(self) -> bool:
        return (machine := self.now()) is None or machine.state == "gone"

    def reachable(self) -> Machine:
        return _until(
            lambda: next((m for m in (self.described, self.now()) if m and m.access), None),
            "Machine.access",
        )

    def host(self, folder: Path) -> Host:
        access = self.reachable().access
        assert access is not None
        identity = identities.Identity(PRIVATE_KEY, folder / "identity")
        host_key = Host(access, self.purchase.label, identity, None).connect()
        return Host(access, self.purchase.label, identity, host_key)

    def end(self) -> None:
        if not self.provider.terminate(self.id):
            _until(self.is_gone, "the machine to go")


def start(host: Host, folder: Path, command: str, **fields: Any) -> None:
    run = Run(command=command, **{"limit_s": 120, "stop_grace_s": 1, **fields})
    host.stage(run, Artifacts(str(folder / "artifacts"), 10**7), None, None)
    host.start()


def finish(host: Host) -> RunStatus:
    def ended() -> RunStatus | None:
        status = host.poll(0)
        return status if status.phase in ("exited", "lost") else None

    return _until(ended, "the command to exit")


class ProviderContract:
    """Subclass it as `TestNAME`, with a fixture `subject` that returns a Subject."""

    @pytest.fixture
    def offer(self, subject: Subject) -> Offer:
        return _offers(subject)[0]

    @pytest.fixture
    def held(self, subject: Subject, offer: Offer) -> Iterator[Held]:
        provider = subject.provider
        held = Held.buy(provider, purchase_of(provider.quote(offer), **subject.job))
        yield held
        with suppress(ProviderError):
            provider.terminate(held.id)

    def test_offers_are_in_common_units(self, subject: Subject) -> None:
        offers, rents = _offers(subject), subject.provider.capabilities.rents
        assert offers
        assert len({offer.key for offer in offers}) == len(offers)
        for offer in offers:
            assert (offer.provider, offer.rental) == (subject.provider.name, rents)
            assert isinstance(offer.rent_usd_per_hour, Decimal)
            assert offer.rent_usd_per_hour > 0 or not rents
            assert offer.country is None or (len(offer.country) == 2 and offer.country.isupper())
            assert all(isinstance(value, str) for value in offer.details.values())

    def test_a_quote_agrees_and_creates_nothing(self, subject: Subject, offer: Offer) -> None:
        quoted = subject.provider.quote(offer)
        assert (quoted.key, quoted.rent_usd_per_hour) == (offer.key, offer.rent_usd_per_hour)
        assert subject.provider.machines() == []
        assert _has(subject, 0)

    def test_a_machine_is_listed_until_it_is_terminated(self, subject: Subject, held: Held) -> None:
        provider = subject.provider
        assert held.reachable().id == held.id
        assert _has(subject, 1)
        if provider.capabilities.lists_machines:
            (listed,) = provider.machines()
            assert listed.id == held.id
            assert listed.state in ("booting", "queued", "running")
            assert not provider.capabilities.labels_machines or listed.label == held.purchase.label
        held.end()
        _until(lambda: all(m.state == "gone" for m in provider.machines()), "an empty listing")
        _until(lambda: _has(subject, 0), "the service to have no machines")

    def test_terminate_can_be_repeated(self, held: Held) -> None:
        held.end()
        held.end()
        assert held.is_gone()

    def test_a_command_runs_once_with_its_environment(self, held: Held, tmp_path: Path) -> None:
        host, tally = held.host(tmp_path), tmp_path / "tally"
        command = f'echo ran >> {tally}; printf "%s\\n" "$WORDS"; exit 7'
        start(host, tmp_path, command, env={"WORDS": "it's $(here)"})
        host.start()
        status = finish(host)
        assert (status.phase, status.exit_code) == ("exited", 7)
        assert b"it's $(here)\n" in status.log
        assert tally.read_text() == "ran\n"

    def test_terminate_ends_a_running_command(self, held: Held, tmp_path: Path) -> None:
        file = tmp_path / "pid"
        start(held.host(tmp_path), tmp_path, f"echo $$ > {file}; exec sleep 100")
        pid = int(
            _until(lambda: file.exists() and file.read_text().strip(), "the command to start")
        )
        assert _is_alive(pid)
        held.end()
        _until(lambda: not _is_alive(pid), "the command to die")


def _offers(subject: Subject) -> list[Offer]:
    return subject.provider.offers([OfferQuery(gpu_count=subject.job.get("gpu_count", 1))]).offers


def _has(subject: Subject, count: int) -> bool:
    return subject.count_machines is None or subject.count_machines() == count


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
