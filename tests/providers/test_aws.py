import base64
import json
import sys
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import botocore.session
import pytest
import requests

from gpusched.errors import InputError
from gpusched.plugin.testing import Held, open_adapter, purchase_of
from gpusched.providers import aws, recording, registry
from gpusched.providers.aws import groups
from gpusched.providers.aws.api import Api
from gpusched.providers.base import (
    AuthError,
    Declined,
    Gang,
    InvalidRequest,
    OfferUnavailable,
    ProviderError,
    StopCause,
)
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.providers.redaction import redact
from gpusched.sandbox import aws as wire
from gpusched.sandbox.aws_protocol import secret_of, xml
from gpusched.settings import load_settings
from tests.providers.clouds import answer_with, simulated
from tests.support.waiting import until


@pytest.fixture
def cloud(tmp_path):
    with simulated("aws", tmp_path) as cloud:
        cloud.host = cloud.market.add("0.805", "0.305", stock=9)
        yield cloud


def seen(held, state):
    return until(lambda: (m := held.now()) and m.state == state and m, what=state)


def refusal(code, message="no"):
    return xml("Response", {"Errors": {"Error": {"Code": code, "Message": message}}}).encode()


def node(cloud, rank, *labels):
    gang = Gang(rank=rank, labels=labels, first_machine_id=None)
    purchase = replace(purchase_of(cloud.offer(), label=labels[rank]), gang=gang)
    return Held.buy(cloud.provider, purchase), cloud.ledger.rentals()[-1]


# Offers


def test_a_price_is_the_machine_with_its_address_and_its_disk(cloud):
    on_demand, spot = cloud.offer(), cloud.offer("spot")
    # AWS lists $0.80 and $0.30 an hour, beside dearer Windows prices and an older spot price.
    assert on_demand.rent_usd_per_hour == Decimal("0.80") + Decimal("0.005")
    assert spot.rent_usd_per_hour == Decimal("0.30") + Decimal("0.005")
    # The image needs 75 GB, at $0.08 a month each.
    assert round(spot.disk_usd_per_hour(20), 6) == Decimal("0.008219")
    assert (spot.gpu, spot.vram_gb, spot.country, spot.network) == ("L4", 24, "US", "us-east-1a")


def test_each_zone_offers_its_cheapest_size_that_is_big_enough(cloud):
    cloud.market.quirks.add("short-pages")
    cloud.market.add("1.50", cpus=64, extra={"zone": "us-east-1a"})
    cloud.market.add("1.70", cpus=64, country="DE")
    cloud.market.add("0.10", gpu_count=0)

    def rents(**want):
        offers = cloud.offers(**want)
        return {o.network: float(o.rent_usd_per_hour) for o in offers if o.kind == "on-demand"}

    assert rents() == {"us-east-1a": 0.805, "eu-central-1a": 1.7}
    assert rents(cpus=32) == {"us-east-1a": 1.5, "eu-central-1a": 1.7}
    assert rents(gpu_count=0) == {"us-east-1a": 0.1}


def test_a_quote_has_the_spot_price_of_the_moment(cloud):
    offer = cloud.offer("spot")
    cloud.market.set_price(cloud.host, spot="0.405")
    assert cloud.provider.quote(offer).rent_usd_per_hour == Decimal("0.405")
    cloud.host.spot_price = None
    with pytest.raises(OfferUnavailable):
        cloud.provider.quote(offer)


def test_without_a_default_network_only_the_named_subnets_are_used(cloud):
    cloud.market.quirks.add("no-default-vpc")
    scan = cloud.provider.offers([])
    assert not scan.offers and "set GPUSCHED_AWS_SUBNETS" in scan.notes[0]
    cloud.provider = cloud.connect(cloud.market.account.key, subnets=("subnet-us-east-1a",))
    cloud.buy()
    assert cloud.sent()["NetworkInterface"][0]["SubnetId"] == "subnet-us-east-1a"


def test_a_missing_image_is_named(cloud):
    with pytest.raises(InvalidRequest, match="ami-123"):
        cloud.connect(cloud.market.account.key, image="ami-123").offers([])


# Buying


def test_every_request_fits_botocores_model(cloud, monkeypatch):
    """botocore's serializer checks names and types, and this adds the values of enumerations."""
    session, checked = botocore.session.Session(), set()

    def check(value, shape):
        if shape.type_name == "structure":
            assert set(shape.required_members) <= set(value)
            for name, each in value.items():
                check(each, shape.members[name])
        elif shape.type_name == "list":
            for each in value:
                check(each, shape.member)
        elif getattr(shape, "enum", None) and shape.name != "InstanceType":
            assert value in shape.enum

    def call(api, action, call=Api.call, **parameters):
        model = session.get_service_model(api._service)
        check(parameters, model.operation_model(action).input_shape)
        checked.add(action)
        return call(api, action, **parameters)

    monkeypatch.setattr(Api, "call", call)
    monkeypatch.setattr(groups, "SPARED_S", -1)
    cloud.buy(cloud.offer("spot"), max_price=1, ports=["9000/udp"])
    held, _ = node(cloud, 0, "gs-a")
    cloud.provider.start(held.id)
    held.end()
    node(cloud, 0, "gs-b")
    assert checked == set(cloud.sandbox._wires["aws"]._actions)


def test_the_documented_policy_allows_every_call_and_no_other(cloud):
    page = (Path(__file__).parents[2] / "docs/providers/aws.md").read_text()
    statements = json.loads(page.split("```json")[1].split("```")[0])["Statement"]
    allowed = {action.partition(":")[2] for each in statements for action in each["Action"]}
    implied = {"CreateTags", "CreateServiceLinkedRole"}
    assert allowed - implied == set(cloud.sandbox._wires["aws"]._actions)


def test_a_repeated_launch_gives_the_same_machine_and_a_changed_one_is_not_declined(cloud):
    purchase = purchase_of(cloud.offer())
    assert cloud.provider.create(purchase) == cloud.provider.create(purchase)
    assert cloud.sent()["ClientToken"] == purchase.label
    with pytest.raises(ProviderError, match="IdempotentParameterMismatch") as raised:
        cloud.provider.create(replace(purchase, start_within_s=5))
    assert not isinstance(raised.value, Declined) and len(cloud.ledger.rentals()) == 1


def test_a_machine_gets_no_key_and_no_role(cloud):
    cloud.buy()
    sent, key = cloud.sent(), cloud.market.account.key
    text = json.dumps(sent) + base64.b64decode(sent["UserData"]).decode()
    assert key not in text and secret_of(key) not in text and "IamInstanceProfile" not in sent


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (500, "InsufficientInstanceCapacity", OfferUnavailable),
        (400, "VcpuLimitExceeded", OfferUnavailable),
        (400, "MaxSpotInstanceCountExceeded", OfferUnavailable),
        (400, "Unsupported", OfferUnavailable),
        (403, "UnauthorizedOperation", AuthError),
        (400, "PendingVerification", InvalidRequest),
        (403, "AuthFailure.ServiceLinkedRoleCreationNotPermitted", InvalidRequest),
        (500, "InternalError", ProviderError),
        (400, "SomethingNew", ProviderError),
    ],
)
def test_an_error_is_read_by_its_code_and_not_by_its_status(monkeypatch, status, code, error):
    keys = {"access_key_id": "the-id", "secret_access_key": "the-secret"}
    provider = open_adapter(aws.PLUGIN, regions="us-east-1", url="http://127.0.0.1:9", **keys)
    answer_with(monkeypatch, refusal(code, "the-id of arn:aws:iam::1:user/ada"), status)
    heard = []
    with recording.listening(heard.append), pytest.raises(ProviderError, match=code) as raised:
        provider.start("us-east-1/i-1")
    assert type(raised.value) is error
    told = str(raised.value) + json.dumps(redact(heard[0], "ssh-ed25519 AAAA"))
    assert "the-id" not in told and "user/ada" not in told


@pytest.mark.parametrize("body", [b"<DescribeInstancesResponse/>", b"<Other/>", b""])
def test_a_reply_without_a_list_is_not_an_empty_listing(cloud, monkeypatch, body):
    answer_with(monkeypatch, body)
    with pytest.raises(ProviderError):
        cloud.provider.machines()


def test_a_failure_before_the_launch_is_declined_and_a_later_try_succeeds(cloud):
    purchase = purchase_of(cloud.offer())
    cloud.market.quirks.add("slow-groups")
    cloud.market.fail("firewall", "lost")
    for _ in range(2):
        with pytest.raises(Declined) as raised:
            cloud.provider.create(purchase)
        assert not isinstance(raised.value, InvalidRequest | OfferUnavailable)
    cloud.provider.create(purchase)
    (rental,) = cloud.ledger.rentals()
    assert rental.ports == ["22/tcp"]


def test_many_ports_fit_in_tags_and_are_opened_for_that_job_alone(cloud):
    ports = [f"{number}/tcp" for number in range(8000, 8040)]
    held, rental = cloud.buy(ports=ports)
    assert set(held.reachable().ports) == set(ports) == set(rental.ports) - {"22/tcp"}
    assert cloud.buy()[1].ports == ["22/tcp"]


# Several nodes


def test_only_the_nodes_of_one_job_are_open_to_each_other(cloud):
    (held, first), (_, second) = (node(cloud, rank, "gs-a", "gs-b") for rank in (0, 1))
    other, single = node(cloud, 0, "gs-c", "gs-d")[1], cloud.buy()[1]

    def admitted(rental):
        rules = rental.extra["group"]["rules"]
        return [rule["Groups"][0]["GroupId"] for rule in rules if rule["IpProtocol"] == "-1"]

    def group(rental):
        return rental.extra["request"]["NetworkInterface"][0]["SecurityGroupId"]

    assert admitted(first) == group(first) == group(second) != group(other)
    assert admitted(single) == [] and "Placement" not in single.extra["request"]
    assert first.extra["request"]["Placement"] == second.extra["request"]["Placement"]
    assert held.reachable().private_address == "127.0.0.1"


def test_a_later_job_deletes_the_groups_that_are_old_and_unused(cloud, monkeypatch):
    def names():
        made = cloud.market.account.extra["security groups"]["us-east-1"].values()
        return {group["name"].removeprefix(groups.NODES) for group in made}

    node(cloud, 0, "gs-ended")[0].end()
    node(cloud, 0, "gs-running")
    assert names() == {"gs-ended", "gs-running"}
    monkeypatch.setattr(groups, "SPARED_S", -1)
    node(cloud, 0, "gs-new")
    assert names() == {"gs-running", "gs-new"}


# A machine's life


def test_an_id_that_is_not_known_yet_is_neither_gone_nor_ended(cloud):
    cloud.market.listing_delay_s = 600
    held, rental = cloud.buy()
    assert (held.now(), cloud.provider.terminate(held.id)) == (None, False)
    assert cloud.ledger.live() == [rental]


def test_the_listing_has_every_page_of_every_region_or_fails(cloud):
    cloud.market.quirks.add("short-pages")
    cloud.market.add("0.90", country="DE")
    us, de = sorted(
        (o for o in cloud.offers() if o.kind != "spot"), key=lambda o: o.country != "US"
    )
    ids = {cloud.buy(offer)[0].id for offer in (us, us, us, de)}
    assert {machine.id for machine in cloud.provider.machines()} == ids
    with pytest.raises(AuthError, match="eu-south-2"):  # which the account has not enabled
        cloud.connect(cloud.market.account.key, regions=("us-east-1", "eu-south-2")).machines()


def test_a_machine_can_be_ended_after_its_region_has_left_the_settings(cloud):
    held, _ = cloud.buy()
    elsewhere = cloud.connect(cloud.market.account.key, regions=("eu-central-1",))
    elsewhere.terminate(held.id)
    assert not cloud.ledger.live() and elsewhere.account == cloud.provider.account


def test_a_spot_machines_rate_follows_the_price_up_to_the_jobs_limit(cloud):
    held, rental = cloud.buy(cloud.offer("spot"), max_price="0.50")
    seen(held, "running")
    cloud.market.set_price(cloud.host, spot="0.49")
    assert held.now().usd_per_hour == round(rental.usd_per_hour, 6) == Decimal("0.498219")
    cloud.market.set_price(cloud.host, spot="0.495")
    machine = seen(held, "gone")
    assert machine.stop_cause == StopCause.PREEMPTED
    assert machine.billed_until == pytest.approx(rental.ended_at, abs=0.5)


def test_only_an_on_demand_machine_that_may_park_outlives_its_power_off(cloud):
    spot, on_demand = cloud.offer("spot"), cloud.offer()
    held, parked = cloud.buy(on_demand, start_within_s=0)
    _, unwanted = cloud.buy(on_demand, start_within_s=0, unattended="end")
    _, timed = cloud.buy(spot, end_within_s=1)
    until(lambda: all(rental.reason == "self" for rental in (parked, unwanted, timed)))
    assert (parked.state, unwanted.state, timed.state) == ("stopped", "ended", "ended")
    assert seen(held, "stopped").billing == "disk"

    until(lambda: wire._state(parked) == "stopped")
    parked.gpu_is_taken = True
    with pytest.raises(OfferUnavailable):
        cloud.provider.start(held.id)


# Settings


@pytest.fixture
def bucket_keys(monkeypatch, tmp_path):
    """What a user of another S3 service has set. Returns the requests, none of which is sent."""
    for name in ("GPUSCHED_AWS_URL", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "bucket-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "bucket-secret")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    sent = []

    def send(session, request, **options):
        sent.append(request)
        raise requests.ConnectionError

    monkeypatch.setattr(requests.Session, "send", send)
    return sent


def opened(**settings):
    return registry.open_provider("aws", load_settings(**settings), NoRateLimiter())


def test_credentials_alone_do_not_turn_it_on(bucket_keys):
    assert opened() is None


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({}, "bucket-id"),
        ({"aws_profile": "gpus"}, "profile-id"),
        ({"aws_access_key_id": "own-id", "aws_secret_access_key": "own-secret"}, "own-id"),
    ],
)
def test_a_buckets_endpoint_is_ignored_and_its_keys_come_last(bucket_keys, tmp_path, settings, key):
    profile = "[gpus]\naws_access_key_id = profile-id\naws_secret_access_key = profile-secret\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    with pytest.raises(ProviderError, match="did not answer"):
        opened(aws_regions="eu-west-1", **settings).machines()
    (request,) = bucket_keys
    assert request.url == "https://ec2.eu-west-1.amazonaws.com/"
    assert f"Credential={key}/" in request.headers["Authorization"]


def test_the_sandbox_uses_none_of_the_users_keys(cloud, bucket_keys, monkeypatch):
    for name, value in cloud.sandbox.env("aws").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ProviderError, match="did not answer"):
        opened().machines()
    (request,) = bucket_keys
    assert request.url == f"{cloud.sandbox.url}/"
    assert f"Credential={cloud.market.account.key}/" in request.headers["Authorization"]


def test_what_is_missing_is_named(bucket_keys, monkeypatch):
    with pytest.raises(AuthError, match="ProfileNotFound"):
        opened(aws_regions="us-east-1", aws_profile="absent").machines()
    with pytest.raises(AuthError, match="set both"):
        opened(aws_regions="us-east-1", aws_access_key_id="own-id")
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(AuthError, match="its aws extra"):
        opened(aws_regions="us-east-1")


@pytest.mark.parametrize("regions", ["us-east-1a", "example.com/", "cn-north-1", ","])
def test_a_wrong_region_is_refused(regions):
    with pytest.raises(InputError, match="GPUSCHED_AWS_REGIONS: "):
        load_settings(aws_regions=regions)
