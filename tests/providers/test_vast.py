import dataclasses
import json
import sys
import time
from decimal import Decimal

import pytest
import requests

from gpusched.plugin.testing import PUBLIC_KEY, purchase_of
from gpusched.providers.base import (
    EVERYTHING,
    AuthError,
    Declined,
    InsufficientFunds,
    InvalidRequest,
    OfferQuery,
    OfferUnavailable,
    ProviderError,
    QuotaExceeded,
    RateLimited,
)
from gpusched.providers.vast.adapter import Vast
from gpusched.sandbox.vast import OCI_ERROR, TAKEN, search_quota
from tests.support.needs import need, reference
from tests.support.sandbox import replaying, ssh
from tests.support.waiting import until


@pytest.fixture
def market(sandbox):
    return sandbox.market("vast")


@pytest.fixture
def vast(sandbox, market, pacer):
    return Vast(market.account.key, sandbox.url, pacer, 60)


@pytest.fixture
def adapter(vast):
    return vast


@pytest.fixture
def prices():
    return "0.44", "0.28"


@pytest.fixture
def replay(pacer):
    replies = {}
    with replaying(replies) as url:
        yield Vast("secret", url, pacer, 60), replies


def recording(name):
    return json.loads(reference(f"samples/vast/{name}.json").read_text())


def test_recorded_offers(replay):
    vast, replies = replay
    replies["/api/v0/bundles/"] = recording("search_asks")
    offers = {(offer.gpu, offer.kind): offer for offer in vast.offers([]).offers}
    assert {key: offer.rent_usd_per_hour for key, offer in offers.items()} == {
        ("RTX 5090", "on-demand"): Decimal("0.4"),
        ("RTX 5090", "spot"): Decimal("0.907"),  # a floor above the on-demand price
        ("RTX PRO 6000 WS", "on-demand"): Decimal("1.333333333333"),
        ("RTX PRO 6000 WS", "spot"): Decimal("1.333334"),
    }
    korea, japan = offers["RTX 5090", "on-demand"], offers["RTX PRO 6000 WS", "on-demand"]
    # 0.40 + 8 GB x $1/3 a month / 720 h, and 4/3 + 8 GB x $0.20 / 720 h
    for offer, total in ((korea, "0.403704"), (japan, "1.335556")):
        assert round(offer.rent_usd_per_hour + offer.disk_usd_per_hour(8), 6) == Decimal(total)
    assert round(japan.download_usd_per_gb * 1024, 2) == Decimal("2.67")
    assert japan.upload_usd_per_gb * 1024 == 4
    assert (korea.country, round(korea.vram_gb), korea.compute_capability) == ("KR", 32, 12)
    assert (korea.cpu_arch, korea.takes_image_login) == ("amd64", True)
    assert (korea.download_mbps, korea.upload_mbps, japan.cpus) == (558.3, 784.9, 32)


def test_recorded_instances_keys_and_balance(replay):
    vast, replies = replay
    replies |= {
        "/api/v0/instances/49983543/": recording("instance_stopped"),
        "/api/v0/instances/1/": recording("instance_missing"),
        "/api/v0/users/current/": recording("user_excerpt"),
        "/api/v0/bundles/": recording("search_asks"),
        "/api/v0/ssh/": recording("ssh")["data"],
        "/api/v0/asks/44077682/": {"success": True, "new_contract": 7},
    }
    stopped = vast.machine("49983543")
    assert (stopped.state, stopped.billing, stopped.detail) == ("stopped", "disk", "stopped")
    assert stopped.usd_per_hour == Decimal("0.029444444444")  # 0.026667 + 10 GB x $0.20 / 720 h
    assert vast.machine("1").state == "gone"
    assert vast.balance() == 100
    purchase = purchase_of(vast.offers([]).offers[0])
    registered = dataclasses.replace(purchase, public_key="ssh-ed25519 <scrubbed> a-comment")
    assert vast.create(registered).machine_id == "7"


@pytest.mark.parametrize("quirks", [set(), {"no_gpu_names"}], ids=str)
def test_a_search_uses_vasts_spellings(market, vast, quirks):
    market.quirks = quirks
    for gpu, vram_gb in (("RTX 4090", 24), ("RTX 4090D", 24), ("A100 SXM4", 80), ("Tesla T4", 16)):
        market.add("0.5", gpu=gpu, vram_gb=vram_gb)
    market.add("0.1", gpu="A100 PCIE", vram_gb=40)
    for gpu, name in (("4090", "RTX 4090"), ("a100 80gb", "A100 SXM4"), ("t4", "Tesla T4")):
        assert [o.gpu for o in vast.search(OfferQuery((gpu,)), "on-demand", 9, None).offers] == [
            name
        ]
    market.add("0.5", gpu="New 1")
    fresh = Vast(market.account.key, vast._api.base_url, vast._api.limiter, 60)
    assert "New 1" in [
        o.gpu for o in fresh.search(OfferQuery(("new_1",)), "on-demand", 9, None).offers
    ]


@pytest.mark.parametrize(
    ("needs", "unfit"),
    [
        ({"cpus": 16}, {"cpus": 8}),
        ({"memory_gb": 64}, {"memory_gb": 32}),
        ({"min_vram_gb": 24}, {"vram_gb": 16}),
        ({"blocked_countries": ("DE",)}, {"country": "DE"}),
        ({"regions": ("US",)}, {"country": "DE"}),
        ({"disk_gb": 500}, {"disk_gb": 100}),
        ({"min_cuda": 12.8}, {"cuda": 12.4}),
        ({"min_compute_capability": 7.5}, {"gpu": "Tesla P40"}),
        ({"max_compute_capability": 9}, {"compute_capability": 12}),
        ({"cpu_arch": "amd64"}, {"gpu": "GH200"}),
        ({"min_reliability": 0.99}, {"reliability": 0.9}),
        ({"min_download_mbps": 900}, {"download_mbps": 90}),
        ({"verified": True}, {"verification": "unverified"}),
        ({}, {"verification": "deverified"}),
    ],
    ids=str,
)
def test_cheap_hosts_do_not_hide_the_one_that_fits(market, vast, needs, unfit):
    market.add("0.30", **unfit)
    fitting = market.add("0.90")
    assert [o.id for o in vast.search(OfferQuery(**needs), "on-demand", 1, None).offers] == [
        fitting.id
    ]


@pytest.mark.parametrize(
    ("quirks", "cost", "reach"),
    [(set(), 1, "0.35"), ({"no_price_filter"}, 3, "0.50"), ({"quota_counts_limit"}, 3, "0.35")],
    ids=str,
)
def test_a_page_tells_its_cost_and_how_far_it_is_complete(market, vast, quirks, cost, reach):
    market.quirks = quirks
    for price in ("0.60", "0.30", "0.50", "0.40"):
        market.add(price)
    page = vast.search(OfferQuery(), "on-demand", 3, Decimal("0.35"), capped=True)
    assert (page.cost, page.reach) == (cost, Decimal(reach))
    assert vast.allowance().remaining == 20_000 - cost
    assert vast.search(OfferQuery(), "on-demand", 5, None).reach == EVERYTHING


def test_an_affordable_bid_comes_with_its_machines_on_demand_price(market, vast):
    cheap, _ = market.add("0.25", spot="0.30"), market.add("0.90", spot="0.80")
    offers = vast.search(OfferQuery(), "spot", 2, Decimal("0.35")).offers
    assert [o.id for o in offers if o.kind == "on-demand"] == [cheap.id]


def test_the_sandbox_caps_a_page_and_redirects_a_path_without_its_slash(sandbox, market):
    for _ in range(513):
        market.add("0.30")
    call = {"headers": {"Authorization": f"Bearer {market.account.key}"}, "allow_redirects": False}
    page = requests.post(f"{sandbox.url}/api/v0/bundles/", json={"limit": 999}, **call)
    assert (len(page.json()["offers"]), page.headers["X-RateLimit-Remaining"]) == (512, "19488")
    for method, path in (("GET", "users/current"), ("POST", "bundles"), ("PUT", "asks/1")):
        assert requests.request(method, f"{sandbox.url}/api/v0/{path}", **call).status_code == 308


def test_both_kinds_claim_one_offer_priced_for_all_its_gpus(market, vast):
    host = market.add("1.20", spot="0.80", gpu_count=4)
    market.malformed_offers = 1
    scan = vast.offers([OfferQuery(gpu_count=4)])
    assert [(o.kind, o.rent_usd_per_hour, o.biddable, o.claims) for o in scan.offers] == [
        ("on-demand", Decimal("1.20"), False, (host.id,)),
        ("spot", Decimal("0.80"), True, (host.id,)),
    ]
    assert scan.notes == ["skipped 1 malformed offer"]


def test_a_spent_quota_is_asked_no_more_until_midnight(market, vast, offer):
    found = offer()
    market.quirks.add("search_quota")
    for call in (lambda: vast.quote(found), lambda: vast.quote(found), lambda: vast.offers([])):
        with pytest.raises(QuotaExceeded, match="quota is spent until 00:00 UTC") as refusal:
            call()
        assert (time.time() + refusal.value.retry_after_s) % 86400 < 60
    assert search_quota(market.account).refusals == 1
    assert vast.machines() == []


def test_the_last_rows_are_for_quotes_alone(market, vast, offer):
    found = offer()
    search_quota(market.account).used = 19_000
    vast.quote(found)
    for call in (lambda: vast.offers([]), lambda: vast.search(OfferQuery(), "spot", 1, None)):
        with pytest.raises(QuotaExceeded, match="999 of 20,000 rows left"):
            call()
    assert vast.quote(found) == found


def test_without_headers_each_search_counts_in_full(replay):
    vast, replies = replay
    replies["/api/v0/bundles/"] = {"offers": []}
    assert vast.search(OfferQuery(), "spot", 7, None).cost == 7
    assert vast.allowance().remaining == 19_993


def test_a_quote_is_of_this_moment(market, vast, offer):
    stale = offer()
    market.set_price(market.hosts[stale.id], "0.50")
    assert vast.quote(stale).rent_usd_per_hour == Decimal("0.50")
    market.remove(market.hosts[stale.id])
    with pytest.raises(OfferUnavailable):
        vast.quote(stale)


@pytest.mark.parametrize(("kind", "rate"), [("on-demand", "0.45"), ("spot", "0.29")])
def test_a_rental_is_of_the_kind_bought_and_its_rate_is_read_back(rent, kind, rate):
    held, rental = rent(kind, disk_gb=50, image="ubuntu")
    assert (rental.kind, rental.label, rental.image) == (kind, held.purchase.label, "ubuntu")
    assert held.now().usd_per_hour == rental.usd_per_hour == Decimal(rate)


def test_a_rate_above_the_quote_shows(rent):
    held, _ = rent(host={"markup": 2})
    assert held.now().usd_per_hour == Decimal("0.884")


def test_our_key_is_added_once_beside_the_users(market, rent):
    market.account.ssh_keys.append("ssh-ed25519 AAAA theirs")
    rent(), rent()
    assert market.account.ssh_keys == ["ssh-ed25519 AAAA theirs", PUBLIC_KEY]


def test_a_failure_before_the_create_call_is_known_to_be_harmless(sandbox, market, vast, offer):
    market.fail("keys", "500")
    with pytest.raises(Declined):
        vast.create(purchase_of(offer()))
    assert sandbox.ledger.calls("vast", "create") == []


def test_a_bid_that_is_too_low_names_the_instance_that_it_left(sandbox, market, vast, offer):
    purchase = purchase_of(offer("spot"))
    market.set_price(market.hosts[purchase.offer.id], rival="0.35")
    created = vast.create(purchase)
    (rental,) = sandbox.ledger.live()
    assert (created.machine_id, rental.state) == (rental.id, "stopped")
    assert created.unusable
    assert sandbox.ledger.calls("vast", "create")[0].body["cancel_unavail"] is True


@pytest.mark.parametrize("fault", ["500", "html", "lost"])
def test_an_unknown_outcome_is_sent_once_and_found_by_label(sandbox, market, vast, offer, fault):
    purchase = purchase_of(offer())
    market.fail("create", fault, after=True)
    with pytest.raises(ProviderError) as failure:
        vast.create(purchase)
    assert not isinstance(failure.value, Declined)
    assert len(sandbox.ledger.calls("vast", "create")) == 1
    assert [machine.label for machine in vast.machines()] == [purchase.label]


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda market, host: market.remove(host), OfferUnavailable),
        (lambda market, host: market.rent(market.open_account(), host), OfferUnavailable),
        (lambda market, host: market.set_balance(0), InsufficientFunds),
        (lambda market, host: setattr(host, "disk_gb", 1), InvalidRequest),
        (lambda market, host: market.fail("create", "429"), RateLimited),
    ],
)
def test_refusals_are_told_apart(market, vast, offer, mishap, error):
    purchase = purchase_of(offer())
    mishap(market, market.hosts[purchase.offer.id])
    with pytest.raises(error):
        vast.create(purchase)
    assert not market.account.live


def test_a_bad_keys_404_never_means_gone_or_empty(sandbox, rent, pacer):
    held, _ = rent()
    stranger = Vast("mistyped", sandbox.url, pacer, 60)
    for call in (
        stranger.machines,
        lambda: stranger.machine(held.id),
        lambda: stranger.terminate(held.id),
        lambda: stranger.create(held.purchase),
    ):
        with pytest.raises(AuthError):
            call()


@pytest.mark.parametrize(
    "reply",
    [
        ({"error": "deprecated_endpoint"}, 410),
        ({}, 404),
        {},
        {"success": False, "instances": [], "msg": "secret \x1b[2J"},
        {"instances": [{"id": "seven"}]},
        {"instances": [], "next_token": "again"},
    ],
    ids=str,
)
def test_an_odd_reply_never_means_gone_or_empty(replay, reply):
    vast, replies = replay
    replies |= {"/api/v1/instances/": reply, "/api/v0/instances/7/": reply}
    for call in (vast.machines, lambda: vast.machine("7"), lambda: vast.terminate("7")):
        with pytest.raises(ProviderError) as failure:
            call()
        assert "secret" not in str(failure.value)
        assert str(failure.value).isprintable()


def test_a_listing_has_every_page_or_fails(market, vast):
    host = market.add("0.30", stock=60, never_boots=True)
    ids = [market.rent(market.account, host).id for _ in range(60)]
    assert [machine.id for machine in vast.machines()] == ids
    market.fail("list", "delay", seconds=0)
    market.fail("list", "500")
    with pytest.raises(ProviderError):
        vast.machines()


def test_each_state_says_what_it_bills(market, rent):
    held, rental = rent(host={"never_boots": True})
    seen = []
    for state in ("booting", "running", "offline", "stopped", "failed", "ended"):
        market.change(rental, state)
        seen.append((held.now().state, held.now().billing))
    assert seen == [
        ("booting", "disk"),
        ("running", "full"),
        ("running", "none"),
        ("stopped", "disk"),
        ("failed", "disk"),
        ("gone", "none"),
    ]


@pytest.mark.parametrize(("actual", "goal"), [("created", "stopped"), ("exited", "running")])
def test_a_container_that_cannot_run_is_a_failure_and_no_preemption(replay, actual, goal):
    vast, replies = replay
    row = {"id": 7, "actual_status": actual, "status_msg": "OCI runtime create failed"}
    row |= dict.fromkeys(("cur_state", "intended_status", "next_state"), goal)
    replies["/api/v0/instances/7/"] = {"instances": row | {"is_bid": False}}
    machine = vast.machine("7")
    assert (machine.state, machine.billing) == ("failed", "disk")
    assert "OCI runtime" in machine.detail
    replies["/api/v0/instances/7/"] = {"instances": row | {"is_bid": True, "status_msg": None}}
    assert vast.machine("7").state == "stopped"


@pytest.mark.parametrize("quirks", [set(), {"proxy_only"}], ids=str)
def test_direct_and_proxied_ports_are_each_read_right(market, rent, quirks):
    market.quirks = quirks
    held, rental = rent()
    target = held.reachable().access.ssh
    assert (target.user, target.host, target.port) == ("root", "127.0.0.1", rental.ssh_port)


def test_an_address_that_is_no_host_name_is_not_dialled(replay):
    vast, replies = replay
    row = {"id": 7, "actual_status": "running", "ssh_host": "-not a host", "ssh_port": 22}
    replies["/api/v0/instances/7/"] = {"instances": row}
    assert vast.machine("7").access is None


def test_tcp_and_udp_ports_are_opened(rent):
    held, rental = rent(ports=["8080", "9000/udp"])
    assert set(rental.ports) == {"8080/tcp", "9000/udp"}
    assert held.reachable().ports["9000/udp"] == "127.0.0.1:9000"


def test_an_outbid_instance_comes_back_when_the_bid_is_raised(market, vast, rent):
    held, rental = rent("spot")
    held.reachable()
    assert vast.rival_bid(held.purchase.offer, held.id) is None
    market.set_price(rental.host, rival="0.31")
    assert (held.now().state, held.now().detail) == ("stopped", "outbid")
    assert vast.rival_bid(held.purchase.offer, held.id) == Decimal("0.31")
    assert vast.raise_bid(held.id, Decimal("0.33")) == Decimal("0.33")
    assert held.reachable().usd_per_hour == Decimal("0.334")


def test_an_empty_balance_is_told_from_a_preemption(market, vast, rent):
    rent("spot")
    market.set_balance(0)
    assert [(m.state, m.detail) for m in vast.machines()] == [("stopped", "empty balance")]


@pytest.mark.parametrize("quirks", [set(), {"no_such_instance"}], ids=str)
def test_a_delete_is_urgent_and_a_second_one_is_proof(sandbox, market, vast, pacer, rent, quirks):
    market.quirks = quirks
    held, _ = rent()
    assert [vast.terminate(held.id), vast.terminate(held.id)] == [False, True]
    assert sandbox.ledger.live() == []
    assert {bucket for bucket, _, urgent in pacer.taken if urgent} == {"vast:delete"}


def test_charges_come_once_vast_shows_them(market, vast, rent):
    (held, rental), _ = rent(), rent()
    held.reachable()
    held.end()
    billed = vast.billed([held.id, "1"], rental.created_at)
    assert billed == {held.id: round(rental.bill().total, 12)}
    market.billing_delay_s = 600
    assert vast.billed([held.id], rental.created_at) == {}


@pytest.mark.parametrize("tool", ["curl", "wget", "python3"])
def test_a_machine_ends_itself_with_whichever_tool_it_has(
    sandbox, market, vast, rent, tmp_path, tool
):
    (held, rental), (_, other) = rent(), rent()
    held.reachable()
    key_file = sandbox.home(rental) / ".gpusched/vast-instance"
    until(lambda: key_file.exists() and key_file.read_text(), what="onstart")
    assert key_file.stat().st_mode & 0o077 == 0
    assert market.account.key not in rental.onstart + vast.self_destruct
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / tool).symlink_to(sys.executable if tool == "python3" else need(tool))
    ssh(tmp_path, rental.ssh_port, f"PATH={tools}\n{vast.self_destruct}")
    until(lambda: rental.reason == "self", what="the rental to end")
    assert sandbox.ledger.live() == [other]


def test_logins_do_not_land_in_tmux(sandbox, rent):
    _, rental = rent()
    until(lambda: rental.state == "running" and (sandbox.home(rental) / ".no_auto_tmux").exists())


@pytest.mark.parametrize("refusal", [*TAKEN, (400, "error", "This machine is unavailable.")])
def test_a_taken_gpu_is_gone_in_any_wording(vast, offer, refusal):
    with pytest.raises(OfferUnavailable):
        vast.create(purchase_of(offer(extra={"refusal": refusal})))


@pytest.mark.parametrize("kind", ["on-demand", "spot"])
@pytest.mark.parametrize(
    ("message", "state"),
    [
        (OCI_ERROR, "failed"),
        ("manifest for me/mine:1 not found: manifest unknown", "failed"),
        ("failed to register layer: no space left on device", "failed"),
        ("Get:7 http://archive jammy/main liberror-perl; Retrying in 5 seconds", "booting"),
    ],
)
def test_a_start_failure_is_read_from_the_status(rent, kind, message, state):
    held, _ = rent(kind, host={"extra": {"start_error": message}})
    assert (held.now().state, held.now().stop_cause == "job_fault") == (
        state,
        "manifest unknown" in message,
    )


@pytest.mark.parametrize("quirks", [{"team"}, {"team", "team_lists_keys"}], ids=len)
def test_a_teams_key_is_noticed_and_rents(market, vast, rent, tmp_path, quirks):
    assert vast.check()[0] == "a personal key"
    market.quirks = quirks
    assert vast.check()[0].startswith("a team's key")
    held, rental = rent()
    held.reachable()
    vast.authorize(held.id, PUBLIC_KEY)
    assert ssh(tmp_path, rental.ssh_port, "echo in").stdout == b"in\n"


@pytest.mark.parametrize(
    ("image", "registry"), [("ghcr.io/me/mine:1", "ghcr.io"), ("me/mine", "docker.io")]
)
def test_a_private_image_is_pulled_with_its_login(market, vast, offer, image, registry):
    market.account.extra["private_images"] = {image: f"-u me -p t0ken {registry}"}
    states = []
    for login in (("me", "t0ken"), None):
        purchase = dataclasses.replace(purchase_of(offer(), image=image), image_login=login)
        states.append(vast.machine(vast.create(purchase).machine_id).state)
    assert states == ["running", "failed"]


@pytest.mark.parametrize("password", ['t0ken"é', "t0ken with spaces"])
@pytest.mark.parametrize("status", [200, 400, 429, 500])
def test_a_registry_password_reaches_no_error(vast, offer, status, password):
    echo = {"refusal": (status, "invalid_args", f"bad image_login: -u me -p {password}")}
    purchase = dataclasses.replace(purchase_of(offer(extra=echo)), image_login=("me", password))
    with pytest.raises(ProviderError, match="image_login") as failure:
        vast.create(purchase)
    assert "t0ken" not in str(failure.value)
