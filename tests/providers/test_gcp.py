import sys
from decimal import Decimal

import google.auth
import google.auth.credentials
import pytest
from google.auth.exceptions import DefaultCredentialsError

from gpusched.plugin.testing import purchase_of, start
from gpusched.providers.base import (
    AuthError,
    Declined,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.providers.gcp.catalogue import Zone
from gpusched.providers.gcp.prices import Prices
from gpusched.sandbox.gcp_catalogue import sku
from tests.providers.clouds import answer_with, simulated
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def no_default_credentials(monkeypatch):
    monkeypatch.setattr(google.auth, "default", lambda **_: pytest.fail("looked for credentials"))


@pytest.fixture
def cloud(tmp_path):
    with simulated("gcp", tmp_path) as cloud:
        yield cloud


@pytest.fixture
def host(cloud):
    return cloud.market.add("0.70", spot="0.25", stock=2)


def priced(machine_type, cpus, memory_gb, accelerator=None, count=0, attachable=None):
    def row(description, usd, usage="OnDemand", unit="h"):
        return sku(description, "europe-west4", Decimal(usd), usage, unit)

    spot = "attached to Spot Preemptible VMs"
    prices = Prices(
        [
            row("A2 Instance Core running in Netherlands", "0.03"),
            row("A2 Instance Ram running in Netherlands", "0.004"),
            row("Nvidia Tesla A100 80GB GPU running in Netherlands", "3.9"),
            row("Nvidia Tesla A100 GPU running in Netherlands", "2.9"),
            row("SSD backed Local Storage in Netherlands", "0.073", unit="GiBy.mo"),
            row("Spot Preemptible A2 Instance Core running in Netherlands", "0.01", "Preemptible"),
            row("Spot Preemptible A2 Instance Ram running in Netherlands", "0.001", "Preemptible"),
            row(f"Nvidia Tesla A100 80GB GPU {spot} running in Netherlands", "1.5", "Preemptible"),
            row(f"SSD backed Local Storage {spot} in Netherlands", "0.0365", unit="GiBy.mo"),
            row("N1 Predefined Instance Core running in Netherlands", "0.03"),
            row("N1 Predefined Instance Ram running in Netherlands", "0.004"),
            row("Nvidia Tesla V100 GPU running in Netherlands", "2.5"),
            row("Balanced PD Capacity in Netherlands", "0.146", unit="GiBy.mo"),
            row("Regional Balanced PD Capacity in Netherlands", "9", unit="GiBy.mo"),
            row("Reserved Nvidia Tesla A100 80GB GPU running in Netherlands", "9"),
            row("A2 Instance Core running in Netherlands", "9", "Commit1Yr"),
            sku("A2 Instance Core running in Americas", "us-central1", Decimal(9)),
        ]
    )
    built_in = [{"guestAcceleratorType": accelerator, "guestAcceleratorCount": count}]
    machine = {"name": machine_type, "guestCpus": cpus, "memoryMb": memory_gb * 1024}
    zone = Zone("europe-west4-a", attachable or {}, prices, 50)
    return list(zone.offers(machine | {"accelerators": built_in if accelerator else []}))


def test_a_price_is_the_sum_of_its_parts():
    on_demand, spot = priced("a2-ultragpu-2g", 24, 340, "nvidia-a100-80gb", 2)
    # 24 cores 0.72 + 340 GiB 1.36 + 2 GPUs 7.80 + 750 GiB local SSD 0.075 + address 0.005
    assert on_demand.rent_usd_per_hour == Decimal("9.96")
    # 0.24 + 0.34 + 3.00 + 0.0375 + 0.0025
    assert (spot.kind, spot.rent_usd_per_hour) == ("spot", Decimal("3.62"))
    assert spot.disk_usd_per_hour(20) == Decimal("0.01")  # the image's 50 GB at $0.146 a month
    assert (spot.country, spot.vram_gb, spot.stock_known) == ("NL", 80, False)


def test_a_machine_with_an_unpriced_or_unknown_part_is_not_offered():
    offers = priced("a2-highgpu-1g", 12, 85, "nvidia-tesla-a100", 1)
    assert [offer.kind for offer in offers] == ["on-demand"]
    assert priced("a2-highgpu-1g", 12, 85, "nvidia-new", 1) == []


def test_n1_takes_as_many_gpus_as_its_cores_and_the_zone_allow():
    offers = priced("n1-standard-16", 16, 60, attachable={"nvidia-tesla-v100": 4})
    # 16 cores 0.48 + 60 GiB 0.24 + address 0.005, and 2.50 a GPU; one V100 takes 12 cores at most
    assert [(offer.gpu_count, offer.rent_usd_per_hour) for offer in offers] == [
        (2, Decimal("5.725")),
        (4, Decimal("10.725")),
    ]


def test_the_catalogue_is_read_through_every_page_and_kept(cloud, host):
    cloud.market.quirks.add("short-pages")
    brief = cloud.connect(cloud.market.account.key, catalogue_life_s=0)
    offer = cloud.offer("spot")
    assert offer.rent_usd_per_hour == brief.quote(offer).rent_usd_per_hour == Decimal("0.25")
    cloud.market.set_price(host, spot="0.30")
    calls = len(cloud.ledger.calls())
    assert cloud.provider.quote(offer) == cloud.offer("spot") == offer
    assert len(cloud.ledger.calls()) == calls
    assert brief.quote(offer).rent_usd_per_hour == Decimal("0.30")


def test_a_job_without_gpus_gets_the_cheapest_machine_that_is_big_enough(cloud, host):
    for cpus in (2, 8):
        fields = {"cpus": cpus, "memory_gb": 4 * cpus, "extra": {"zone": "us-east1-b"}}
        cloud.market.add(Decimal("0.03") * cpus, gpu_count=0, **fields)
    assert cloud.offer(gpu_count=0).cpus == 2
    offer = cloud.offer(gpu_count=0, memory_gb=16)
    assert (offer.gpu, offer.gpu_count, offer.cpus) == (None, 0, 8)
    assert cloud.buy(offer, gpu_count=0)[1].host.cpus == 8
    assert cloud.sent()["scheduling"]["onHostMaintenance"] == "MIGRATE"
    assert all(offer.gpu_count for offer in cloud.offers())


def test_an_n1_machine_has_its_gpu_attached(cloud):
    cloud.market.add("0.50", gpu="T4")
    assert cloud.buy()[1].host.gpu == "Tesla T4"


@pytest.mark.parametrize(
    ("kind", "model", "end_within_s", "seconds"),
    [("spot", "SPOT", 1, "30"), ("on-demand", "STANDARD", 10**9, str(120 * 86400))],
)
def test_every_vm_deletes_itself_and_its_disk(cloud, host, kind, model, end_within_s, seconds):
    _, rental = cloud.buy(cloud.offer(kind), end_within_s=end_within_s)
    body = cloud.sent()
    assert body["scheduling"] == {
        "provisioningModel": model,
        "instanceTerminationAction": "DELETE",
        "maxRunDuration": {"seconds": seconds},
        "onHostMaintenance": "TERMINATE",
        "automaticRestart": False,
    }
    assert body["disks"][0]["autoDelete"] is True
    assert "serviceAccounts" not in body
    assert (rental.kind, rental.disk_gb) == (kind, 50)


def test_a_repeated_insert_makes_one_vm_even_after_it_was_deleted(cloud, host):
    held, _ = cloud.buy()
    held.end()
    assert cloud.provider.create(held.purchase).machine_id == held.id
    assert len(cloud.ledger.rentals()) == 1


def test_a_name_that_is_taken_is_ours_only_with_our_label(cloud, host):
    held, rental = cloud.buy()
    cloud.market.account.extra["inserts"].clear()  # Google has forgotten the request id
    assert cloud.provider.create(held.purchase).machine_id == held.id
    rental.label = None
    with pytest.raises(OfferUnavailable):
        cloud.provider.create(held.purchase)


def test_no_quota_is_a_done_operation_and_a_gone_offer(cloud, host):
    cloud.market.quirks.add("no-quota")
    with pytest.raises(OfferUnavailable, match="QUOTA_EXCEEDED"):
        cloud.buy(ports=["8080"])
    assert cloud.market.account.extra["firewalls"] == {}


def test_an_internal_error_may_leave_a_vm(cloud, host):
    cloud.market.quirks.add("internal-error")
    purchase = purchase_of(cloud.offer())
    with pytest.raises(ProviderError, match="INTERNAL_ERROR") as raised:
        cloud.provider.create(purchase)
    assert not isinstance(raised.value, Declined)
    assert [machine.label for machine in cloud.provider.machines()] == [purchase.label]


def test_a_late_stock_out_is_a_failed_machine_and_no_endless_boot(cloud, host):
    cloud.market.quirks.add("slow-operations")
    created = cloud.provider.create(purchase_of(cloud.offer()))
    assert cloud.provider.machine(created.machine_id).state == "booting"
    cloud.market.remove(host)
    cloud.market.quirks.clear()
    machine = cloud.provider.machine(created.machine_id)
    assert (machine.state, machine.billing) == ("failed", "none")
    assert "ZONE_RESOURCE_POOL_EXHAUSTED" in machine.detail
    assert cloud.provider.terminate(created.machine_id) is True


def test_a_vm_that_is_still_being_inserted_is_not_gone(cloud, host):
    cloud.market.quirks.add("slow-operations")
    machine_id = cloud.provider.create(purchase_of(cloud.offer())).machine_id
    assert cloud.provider.terminate(machine_id) is False
    cloud.market.quirks.clear()
    cloud.provider.terminate(machine_id)
    assert [rental.state for rental in cloud.ledger.rentals()] == ["ended"]


@pytest.mark.parametrize("fault", ["429", "500"])
def test_trouble_while_waiting_does_not_deny_an_accepted_insert(cloud, host, fault):
    cloud.market.fail("wait", fault)
    held, rental = cloud.buy()
    assert held.id == rental.id


def test_preemption_is_confirmed_in_the_zones_operations(cloud, host):
    held, rental = cloud.buy(cloud.offer("spot"))
    assert held.reachable().billed_from == pytest.approx(rental.running_at, abs=0.001)
    cloud.market.preempt(rental)
    machine = held.now()
    assert (machine.state, machine.detail) == ("gone", "preempted")
    assert machine.billed_until == pytest.approx(rental.ended_at, abs=0.001)


def test_a_firewall_rule_opens_only_this_vm_and_goes_with_it(cloud, host):
    held, rental = cloud.buy(ports=["8080", "9000/udp"])
    rules = cloud.market.account.extra["firewalls"]
    (rule,) = rules.values()
    assert rule["targetTags"] == cloud.sent()["tags"]["items"] == [held.purchase.label]
    assert rule["allowed"] == [
        {"IPProtocol": "tcp", "ports": ["8080"]},
        {"IPProtocol": "udp", "ports": ["9000"]},
    ]
    cloud.market.preempt(rental)
    assert cloud.provider.terminate(held.id) is True
    assert rules == {}


def test_trouble_with_the_firewall_never_keeps_a_vm_alive(cloud, host):
    held, rental = cloud.buy(ports=["8080"])
    cloud.market.fail("firewall", "429")
    with pytest.raises(ProviderError) as raised:
        cloud.provider.terminate(held.id)
    assert rental.state == "ended"
    assert not isinstance(raised.value, Declined)
    assert cloud.provider.terminate(held.id) is True
    assert cloud.market.account.extra["firewalls"] == {}


def test_only_a_job_with_ports_needs_the_right_to_change_firewalls(cloud, host):
    cloud.market.quirks.add("no-firewall-permission")
    with pytest.raises(Declined):
        cloud.buy(ports=["8080"])
    assert cloud.ledger.rentals() == []
    cloud.buy()[0].end()
    assert cloud.ledger.live() == []


def test_a_vm_that_was_never_armed_powers_off_and_still_pays_for_its_disk(cloud, host):
    held, rental = cloud.buy(start_within_s=0)
    until(lambda: rental.state == "stopped", what="the startup script")
    assert (held.now().state, held.now().billing) == ("stopped", "disk")


def test_a_vm_powers_off_when_its_runner_asks(cloud, host, tmp_path):
    held, rental = cloud.buy()
    ending = {"self_destruct": cloud.provider.self_destruct, "self_destruct_after_s": 1}
    start(held.host(tmp_path), tmp_path, "true", **ending)
    until(lambda: rental.state == "stopped", what="the power to go off")
    assert rental.reason == "self"


def test_a_listing_has_every_page_and_every_zone_or_fails(cloud, host, monkeypatch):
    host.stock = 5
    for _ in range(5):
        cloud.market.rent(cloud.market.account, host)
    cloud.market.quirks.add("short-pages")
    assert len(cloud.provider.machines()) == 5
    cloud.market.quirks.add("unreachable-zone")
    with pytest.raises(ProviderError, match="every zone"):
        cloud.provider.machines()
    answer_with(monkeypatch, b"{}")
    with pytest.raises(ProviderError):
        cloud.provider.machines()


def test_a_rate_limit_may_come_as_a_403(cloud):
    cloud.market.quirks.add("rate-limit-as-403")
    cloud.market.fail("list", "429")
    with pytest.raises(RateLimited):
        cloud.provider.machines()


def test_without_a_token_default_credentials_are_found_once_and_refreshed(cloud, monkeypatch):
    class Found(google.auth.credentials.Credentials):
        refreshes = 0

        def refresh(self, request):
            self.token = cloud.market.account.key
            self.refreshes += 1

    found = Found()
    monkeypatch.setattr(google.auth, "default", lambda scopes, once=[found]: (once.pop(), None))
    provider = cloud.connect(None)
    assert provider.machines() == provider.machines() == []
    assert found.refreshes == 1
    found.token = None
    assert provider.machines() == []
    assert found.refreshes == 2


def test_missing_credentials_or_a_missing_extra_say_what_to_do(cloud, monkeypatch):
    def none_found(scopes):
        raise DefaultCredentialsError

    monkeypatch.setattr(google.auth, "default", none_found)
    with pytest.raises(AuthError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        cloud.connect(None).machines()
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(AuthError, match="gcp extra"):
        cloud.connect(None).machines()
    assert cloud.provider.machines() == []
