import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
from jsonschema import Draft202012Validator

from gpusched.plugin.testing import purchase_of
from gpusched.providers.base import (
    Declined,
    InsufficientFunds,
    InvalidRequest,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    RateLimited,
)
from gpusched.providers.runpod import quota as runpod_quota
from gpusched.providers.runpod.countries import Countries
from gpusched.sandbox.faults import Quota
from gpusched.sandbox.runpod import NO_STOCK
from tests.providers.clouds import answer_with, simulated
from tests.support.needs import reference
from tests.support.waiting import until

VOLUME = {"id": "v1", "name": "data", "size": 50, "dataCenter": "EU-RO-1", "type": "STANDARD"}


@pytest.fixture
def cloud(tmp_path):
    with simulated("runpod", tmp_path) as cloud:
        yield cloud


def test_prices_are_per_gpu_both_ways(cloud):
    cloud.market.add("1.20", gpu_count=4)
    assert cloud.offers(gpu_count=1) == []
    offer = cloud.offer(gpu_count=4)
    assert (offer.gpu, offer.rent_usd_per_hour) == ("NVIDIA GeForce RTX 4090", Decimal("1.20"))
    held, _ = cloud.buy(offer, disk_gb=73)  # 73 GB at $0.10 a month is a cent an hour
    assert cloud.sent()["gpu"] == {"id": offer.gpu, "count": 4, "minCudaVersion": "12.8"}
    assert round(held.now().usd_per_hour, 6) == Decimal("1.21")


def test_the_real_rate_is_read_back_and_never_understated(cloud):
    cloud.market.add("0.40", markup="1.5")
    held, rental = cloud.buy(disk_gb=73)
    assert round(held.described.usd_per_hour, 6) == Decimal("0.61")
    cloud.market.quirks.add("cost-includes-disk")
    assert held.now().usd_per_hour >= rental.usd_per_hour


def test_a_quote_follows_price_and_stock(cloud):
    host = cloud.market.add("0.40")
    offer = cloud.offer()
    cloud.market.set_price(host, "0.55")
    assert cloud.provider.quote(offer).rent_usd_per_hour == Decimal("0.55")
    cloud.buy(offer)
    with pytest.raises(OfferUnavailable):
        cloud.provider.quote(offer)


def test_countries_come_from_the_filter_and_pin_the_pod(cloud):
    for centre, country in {"US-DE-1": "US", "EU-RO-1": "RO", "EUR-X-1": "DE"}.items():
        cloud.market.add("0.40", country=country, extra={"centre": centre})
    offers = {offer.country: offer for offer in cloud.offers()}
    assert {country: offer.details["centre"] for country, offer in offers.items()} == {
        "US": "US-DE-1",
        "RO": "EU-RO-1",
        "DE": "EUR-X-1",
    }
    calls = len(cloud.ledger.calls())
    cloud.offers()
    assert len(cloud.ledger.calls()) == calls + 2  # one for each cloud: countries are remembered
    _, rental = cloud.buy(offers["DE"], regions=["DE"])
    assert rental.host.country == "DE"


def test_each_centre_shows_the_cuda_version_that_it_has_itself(cloud):
    for centre, cuda in {"old": 12.2, "middle": 12.6, "new": 13.0}.items():
        cloud.market.add("0.40", cuda=cuda, extra={"centre": centre})

    def scan(*floors):
        offers = cloud.provider.offers([OfferQuery(min_cuda=floor) for floor in floors]).offers
        return {offer.details["centre"]: offer.cuda for offer in offers}

    scan(12.0)
    assert not any("minCudaVersion" in call.query for call in cloud.ledger.calls())
    assert scan(12.8, 12.4) == {"old": 12.2, "middle": 12.4, "new": 13.0}


def test_a_centre_that_sells_out_while_we_ask_is_never_misplaced():
    for missed in range(10):
        countries, asked = Countries(), iter(range(10))

        def centres_in(codes, asked=asked, missed=missed):
            return ["A"] if next(asked) != missed and "RO" in codes else []

        countries.learn(["A"], centres_in)
        assert countries.of("A") in ("RO", None)
    countries = Countries()
    countries.learn(["A"], lambda codes: ["A"])  # the filter is ignored
    assert countries.of("A") is None


def test_countries_wait_for_spare_calls_unless_a_job_needs_them(cloud, monkeypatch):
    cloud.market.add("0.40", country="RO")
    spare = iter(range(4))

    def take(bucket, gap_s, *, urgent=False):
        if bucket == "runpod:buying" and next(spare, None) is None:
            raise RateLimited("none to spare", 9)

    monkeypatch.setattr(cloud.pacer, "take", take)

    assert cloud.offer().country is None
    assert cloud.offer(regions=("RO",)).country == "RO"
    assert sum("countryCodes" in call.query for call in cloud.ledger.calls()) == 10


def test_a_host_in_no_known_country_is_not_bought_for_a_job_that_cares(cloud):
    cloud.market.add("0.20", extra={"centre": None, "cloud": "COMMUNITY"})
    offer = cloud.offer()
    assert (offer.country, offer.verification) == (None, "unverified")
    with pytest.raises(OfferUnavailable, match="country"):
        cloud.buy(offer, placement={"blocked_countries": ["CN"]})
    assert cloud.ledger.rentals() == []
    cloud.buy(offer)
    assert cloud.sent()["cloud"] == "COMMUNITY"


def test_a_pod_in_the_wrong_centre_is_spoiled(cloud):
    cloud.market.add("0.40", country="RO")
    offer = cloud.offer()
    cloud.market.add("0.30", country="US")
    cloud.market.quirks.add("ignores-centre")
    assert "outside" in cloud.provider.create(purchase_of(offer)).unusable


@pytest.mark.parametrize("name", ["v1", "data"])
def test_a_volume_ties_the_pod_to_its_centre(cloud, name):
    cloud.market.account.extra["volumes"] = [VOLUME]
    cloud.market.add("0.40", extra={"centre": "US-KS-2"})
    cloud.market.add("0.20", extra={"centre": "EU-RO-1", "cloud": "COMMUNITY"})
    beside = cloud.market.add("0.40", extra={"centre": "EU-RO-1"})
    (offer,) = (offer for offer in cloud.offers(volume=name) if offer.volume == name)
    _, rental = cloud.buy(offer, volume=name)
    assert rental.host is beside
    assert cloud.sent()["mounts"] == {"network": [{"volumeId": "v1", "path": "/workspace"}]}


def test_an_unknown_or_ambiguous_volume_is_a_note(cloud):
    cloud.market.account.extra["volumes"] = [VOLUME, VOLUME | {"id": "v2"}]
    cloud.market.add("0.40", extra={"centre": "EU-RO-1"})
    scan = cloud.provider.offers([OfferQuery(volume="data"), OfferQuery(volume="typo")])
    assert [offer.volume for offer in scan.offers] == [None]
    assert [note[0] for note in scan.notes] == ["2", "0"]


def test_no_stock_is_told_from_a_wrong_request(cloud, monkeypatch):
    cloud.market.add("0.40", cuda=12.8)
    offer = cloud.offer()
    with pytest.raises(OfferUnavailable):
        cloud.buy(offer, placement={"min_cuda": 13})
    with pytest.raises(InvalidRequest, match="image not found"):
        cloud.buy(offer, image="mine:missing")
    with pytest.raises(InvalidRequest, match="UDP"):
        cloud.buy(offer, ports=["9000/udp"])
    cloud.market.set_balance(0)
    with pytest.raises(InsufficientFunds):
        cloud.buy(offer)
    for words in NO_STOCK:
        answer_with(monkeypatch, json.dumps({"status": 400, "detail": words}).encode(), 400)
        with pytest.raises(OfferUnavailable, match=words):
            cloud.buy(offer)
    answer_with(monkeypatch, b'{"title": "Bad", "status": 400, "detail": "disk too big"}', 400)
    with pytest.raises(InvalidRequest, match="disk too big"):
        cloud.buy(offer)


def test_our_key_travels_with_the_pod_and_the_accounts_keys_are_left_alone(cloud):
    cloud.market.add("0.40")
    held, rental = cloud.buy()
    assert rental.ssh_keys == [held.purchase.public_key]
    assert rental.sshd and "22/tcp" in rental.ports
    assert {call.method for call in cloud.ledger.calls()} == {"GET", "POST"}
    assert cloud.market.account.key not in json.dumps(cloud.sent())


def test_only_direct_ssh_is_a_way_in(cloud):
    cloud.market.add("0.40")
    held, rental = cloud.buy()
    assert held.reachable().access.ssh.port == rental.ssh_port
    assert [(m.state, m.access) for m in cloud.provider.machines()] == [("running", None)]
    cloud.market.quirks.add("ports-not-mapped-yet")
    assert (held.now().state, held.now().access, held.now().lacks_ssh) == ("running", None, False)
    cloud.market.quirks = {"no-public-ip"}
    assert (held.now().lacks_ssh, held.now().billing, held.now().access) == (True, "full", None)


def test_ram_and_cores_are_asked_for_per_gpu_and_left_out_where_they_are_unknown(cloud):
    cloud.market.add("1.20", gpu_count=4, memory_gb=200, cpus=32, stock=2)
    offer = cloud.offer(gpu_count=4)
    cloud.buy(offer, memory_gb=65, cpus=8)
    assert cloud.sent()["gpu"].items() >= {"minRamPerGpu": 17, "minVcpuCountPerGpu": 2}.items()
    cloud.market.quirks.add("no-size-filters")
    cloud.buy(offer, memory_gb=65, cpus=8)
    assert [call.status for call in cloud.ledger.calls(operation="create")] == [201, 422, 201]


def create_private(cloud, password):
    purchase = purchase_of(cloud.offer(), image="ghcr.io/private/net:1", image_login="HUB")
    return cloud.provider.create(replace(purchase, image_login=("me", password))).machine_id


def test_a_login_is_stored_once_and_replaced_when_its_password_changes(cloud):
    cloud.market.add("0.40", stock=9)
    theirs = {"name": "the-users-own", "username": "me", "password": "theirs"}
    logins = cloud.market.account.extra["registries"] = {"1": theirs}
    assert cloud.offer().takes_image_login
    pods = [create_private(cloud, "first"), create_private(cloud, "first")]
    assert [each["password"] for each in logins.values()] == ["theirs", "first"]
    assert "first" not in json.dumps([cloud.sent(), *(each["name"] for each in logins.values())])

    for pod in pods:
        cloud.provider.terminate(pod)
    create_private(cloud, "second")

    assert [each["password"] for each in logins.values()] == ["theirs", "second"]
    assert logins[cloud.sent()["registry"]]["password"] == "second"


def test_a_login_that_another_worker_has_just_stored_is_used(cloud):
    cloud.market.add("0.40", stock=2)
    slow_listing = cloud.market.fail("registry", "hold", after=True)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(create_private, cloud, "hunter2")
        until(lambda: slow_listing.hits)
        create_private(cloud, "hunter2")
        slow_listing.clear()
        slow.result()
    assert len(cloud.market.account.extra["registries"]) == 1
    assert 400 in [call.status for call in cloud.ledger.calls(operation="registry")]


@pytest.mark.parametrize("status", [400, 403, 422, 429, 500])
def test_a_login_that_cannot_be_stored_buys_nothing_and_is_not_quoted(cloud, status):
    cloud.market.add("0.40")
    purchase = replace(purchase_of(cloud.offer()), image_login=("me", "hunter2"))

    def reply(session, request, **options):
        response = requests.Response()
        response.status_code = status if request.method == "POST" else 200
        response.raw = io.BytesIO(b'{"registries": [], "detail": "hunter2"}')
        assert request.path_url == "/v2/registries"
        return response

    with patch.object(requests.Session, "send", reply), pytest.raises(Declined) as raised:
        cloud.provider.create(purchase)
    assert "hunter2" not in str(raised.value)


def test_a_key_that_may_not_store_logins_is_no_bad_key(cloud):
    cloud.market.add("0.40")
    cloud.market.quirks.add("no-registry-scope")
    with pytest.raises(InvalidRequest, match="RUNPOD_API_KEY may not"):
        create_private(cloud, "hunter2")


def test_a_stopped_pod_is_not_gone_and_may_pay_for_its_disk(cloud):
    cloud.market.add("0.40")
    held, rental = cloud.buy()
    cloud.market.change(rental, "stopped")
    machine = held.now()
    assert (machine.state, machine.billing, machine.usd_per_hour) == ("stopped", "none", None)
    rental.extra["mounts"] = {"persistent": {"size": 10, "path": "/data"}}
    assert held.now().billing == "disk"
    cloud.market.change(rental, "failed")
    assert (held.now().state, held.now().billing) == ("failed", "full")


def test_a_listing_is_read_to_its_last_page(cloud):
    host = cloud.market.add("0.40", stock=5000, boot_s=3600)
    for number in range(2100):
        cloud.market.rent(cloud.market.account, host, label=f"pod-{number}")
    assert len({machine.label for machine in cloud.provider.machines()}) == 2100
    assert len(cloud.ledger.calls(operation="list")) == 3


def test_a_short_page_need_not_be_the_last(cloud):
    host = cloud.market.add("0.40", stock=5, boot_s=3600)
    for _ in range(5):
        cloud.market.rent(cloud.market.account, host)
    cloud.market.quirks.add("short-pages")
    assert len(cloud.provider.machines()) == 5


@pytest.mark.parametrize(
    "reply",
    [
        {},
        {"pods": [{"name": "no id", "status": "RUNNING"}]},
        {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": None}},
        {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": "the same for ever"}},
    ],
)
def test_a_listing_that_cannot_be_read_whole_is_an_error(cloud, monkeypatch, reply):
    answer_with(monkeypatch, json.dumps(reply).encode())
    with pytest.raises(ProviderError):
        cloud.provider.machines()


def test_a_proxys_404_does_not_mean_gone(cloud, monkeypatch):
    answer_with(monkeypatch, b"<html>Not found</html>", 404, "text/html")
    for call in (cloud.provider.machine, cloud.provider.terminate):
        with pytest.raises(ProviderError):
            call("abc")


def test_a_used_up_quota_holds_everyone_before_any_429(cloud):
    cloud.market.quota = Quota(2, window_s=3600)
    cloud.provider.machines()
    assert cloud.pacer.held.keys() == {"runpod:watching"}
    cloud.provider.machines()
    assert cloud.pacer.held["runpod:api"] > 3000
    with pytest.raises(RateLimited):  # this pacer only takes notes
        cloud.provider.machines()


@pytest.mark.parametrize(
    ("state", "wait_s"),
    [
        ('"minute";r=59;t=60, "hour";r=2000;t=3000', None),
        ('"minute";r=24;t=20', None),  # 9 are always kept, and 15 for 20 s
        ('"minute";r=24;t=50', 30),
        ('"minute";r=4;t=12', 12),
        ('"minute";r=59;t=60, "hour";r=400;t=700', 700),
        ('"day";r=9;t=700', None),  # of a quota that no policy names
        ("nonsense;r=;t=x", None),
    ],
)
def test_buying_waits_while_watching_needs_what_is_left(pacer, state, wait_s):
    quota = runpod_quota.Quota(pacer)
    policy = '"minute";q=60;w=60, "hour";q=3000;w=3600'
    quota.follow({"RateLimit-Policy": policy, "RateLimit": state})
    quota.begin_purchase()

    assert pacer.held == ({"runpod:buying": pytest.approx(wait_s)} if wait_s else {})
    assert pacer.taken == [("runpod:buying", 0, False), ("runpod:purchases", 3, False)]


def test_balance_and_bills_may_be_missing(cloud):
    cloud.market.set_balance("12.5")
    assert cloud.provider.balance() == Decimal("12.5")
    cloud.market.quirks.add("no-balance")
    assert cloud.provider.balance() is None
    cloud.market.add("0.40")
    held, _ = cloud.buy()
    held.end()
    cloud.market.billing_delay_s = 3600
    assert cloud.provider.billed([held.id], time.time()) == {}


def test_requests_and_replies_fit_runpods_openapi_file(cloud, monkeypatch):
    spec = json.loads(reference("samples/runpod/openapi-v2.json").read_text())
    exchanges, send = [], requests.Session.send

    def record(session, request, **options):
        exchanges.append(response := send(session, request, **options))
        return response

    monkeypatch.setattr(requests.Session, "send", record)
    cloud.market.account.extra["volumes"] = [VOLUME]
    cloud.market.add("0.40", extra={"centre": "EU-RO-1"})
    offer = cloud.provider.quote(cloud.offers(volume="v1")[-1])
    held, _ = cloud.buy(offer, volume="v1", ports=["8080"], placement={"min_cuda": 12})
    until(lambda: held.now().access)
    with pytest.raises(OfferUnavailable):
        cloud.buy(offer, volume="v1")
    cloud.provider.machines()
    held.end()
    cloud.provider.billed([held.id], time.time())
    cloud.provider.terminate(create_private(cloud, "first"))
    create_private(cloud, "second")

    def resolved(node):
        if "$ref" not in node:
            return node
        _, _, section, name = node["$ref"].split("/")
        return spec["components"][section][name]

    def validate(value, schema):
        Draft202012Validator({**schema, "components": spec["components"]}).validate(value)

    for response in exchanges:
        request, url = response.request, urlsplit(response.request.url)
        (path,) = (p for p in spec["paths"] if re.fullmatch(p.replace("{id}", "[^/]+"), url.path))
        operation = spec["paths"][path][request.method.lower()]
        parameters = {
            p["name"]: p["schema"] for p in map(resolved, operation.get("parameters", []))
        }
        for name, text in parse_qsl(url.query):
            if name != "limit":  # paging is newer than the file
                read = {"array": lambda text: text.split(","), "integer": int}
                validate(read.get(parameters[name].get("type"), str)(text), parameters[name])
        if request.body:
            content = operation["requestBody"]["content"]["application/json"]
            validate(json.loads(request.body), content["schema"])
        reply = resolved(operation["responses"][str(response.status_code)])
        if response.content:
            validate(response.json(), reply["content"][response.headers["Content-Type"]]["schema"])
    assert {response.status_code for response in exchanges} == {200, 201, 204, 400, 404}
