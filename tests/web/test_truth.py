"""Prices are current and the market's, alarms are everywhere, and a job can be understood."""

import html
import re
from decimal import Decimal

import pytest

from gpusched.lifecycle import control
from gpusched.scheduler import scan
from gpusched.scheduler.offer_queries import current_wants, unfinished_specs
from gpusched.store import events, orders, prices
from gpusched.store.markets import state
from gpusched.store.models import Orphan
from tests.support.waiting import until
from tests.web.records import samples, store_order

PAGES = ("/", "/groups", "/machines", "/prices", "/spend", "/providers")


def words(response):
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def rescan(stack, market):
    runtime = stack.client._runtime
    with runtime.db.read() as session:
        wants = current_wants(session, unfinished_specs(session), market)
    scan.refresh(runtime, market, wants)
    with runtime.db.read() as session:
        return {(s.gpu, s.kind): (s.usd_per_hour, s.stock > 0) for s in prices.series(session)}


@pytest.mark.parametrize("market", ["vast", "gcp", "runpod"])
@pytest.mark.parametrize("narrow", [{"regions": ["DE"]}, {"memory_gb": 128}])
def test_what_a_job_asks_for_does_not_change_the_markets_prices(
    markets, make_stack, market, narrow
):
    stack, gpu = make_stack(markets.env(market)), "L4"
    markets.market(market).add("0.32", gpu=gpu, country="US", memory_gb=32)
    markets.market(market).add("0.90", gpu=gpu, country="DE", memory_gb=256)
    before = rescan(stack, market)
    stack.add(gpu=gpu, max_price=0.01, **narrow)

    assert rescan(stack, market) == before and before[gpu, "on-demand"][1]


def test_an_old_price_has_its_age_and_leaves_a_gap(make_stack, dashboard):
    stack = make_stack()
    runtime, key = stack.client._runtime, ("RTX 4090", 1, "on-demand")
    for ago_s in (7200, 7198, 3600):
        with runtime.db.write() as session:
            seen = {key: (Decimal("0.32"), 1)}
            prices.record(session, "vast", seen, lambda *_: True, runtime.now() - ago_s, 60)
    for limit in (0.10, 0.10, 0.11, 0.11, 0.12, 0.12, 0.13, 0.13, 0.14, 0.14, 0.15, 0.31):
        stack.add(gpu="4090", max_price=limit)

    page = dashboard(stack).get("/prices?gpu=4090")

    assert "was $0.32/h, 1 h ago" in words(page) and "1 waiting, $0.31" in words(page)
    assert re.search(r'class="line[^"]*" d="([^"]*)"', page.text)[1].count("M") == 2
    with runtime.db.read() as session:
        (series,) = prices.series(session)
        assert [price for _, price in prices.history(session, series.id, 0)] == [Decimal("0.32")]


def test_the_quoted_price_starts_the_job(markets, make_stack):
    stack = make_stack(markets.env("vast"))
    markets.market("vast").add("0.4141", disk_price=Decimal(0))
    (rejected,) = stack.client.offers(max_price=0.3)["rejected"]
    assert stack.client.offers(max_price=re.search(r"\$([\d.]+)/h", rejected["reason"])[1])[
        "admitted"
    ]


@pytest.mark.parametrize(
    ("market", "setting"),
    [("runpod", "RUNPOD_API_KEY"), ("shadeform", "SHADEFORM_API_KEY")],
)
def test_a_refused_key_is_named(markets, make_stack, market, setting):
    stack = make_stack(markets.env(market) | {setting: "wrong"})
    rescan(stack, market)
    assert f"{market} refused the credentials; check {setting}" in stack.client.status()["notes"][0]


def test_every_page_and_status_have_the_alarms_with_machine_cost_and_remedy(make_stack, dashboard):
    stack = make_stack()
    runtime, web = stack.client._runtime, dashboard(stack)
    stuck = {"state": "terminating", "alarmed_at": 1, "last_error": "vast answered HTTP 500"}
    store_order(stack, runtime.now() - 60, rate="0.5", machine_id="m-17", **stuck)
    with runtime.db.write() as session:
        state(session, "vast").scanned_at = runtime.now()
    assert "vast failing" in words(web.get("/providers"))
    with runtime.db.write() as session:
        session.add(
            Orphan(provider="vast", machine_id="m-9", label="x", usd_per_hour=Decimal("1.2"))
        )

    status = stack.client.status()

    stuck, orphan, _, unwatched, _ = status["notes"]
    assert all(each in stuck for each in ("vast machine m-17", "$0.500/h", "provider's console"))
    assert all(each in orphan for each in ("vast machine m-9", "$1.200/h", "gpusched reap"))
    assert all(each in unwatched for each in ("vast machine m-17", "$0.500/h", "gpusched start"))
    for path in (*PAGES, f"/jobs/{stack.add()}"):
        assert all(note in words(web.get(path)) for note in status["notes"][:4]), path
    assert "Spending now $1.70/h" in words(web.get("/spend"))
    assert samples(web.get("/metrics").text)["provider_paused vast"] == 1


def test_a_stopped_broker_raises_an_alarm_that_is_also_sent(
    markets, make_stack, redis, inbox, dashboard
):
    stack = make_stack(markets.env("vast"), production=True, notify_urls=inbox.url)
    markets.market("vast").add("0.30")
    stack.worker(), stack.beat()
    stack.event(stack.add("sleep 999", max_price=1), "started")
    (rental,) = markets.ledger.live()

    redis.stop()

    until(
        lambda: any(f"vast machine {rental.id} may" in line for line in inbox.received),
        what=stack.logs,
    )
    assert "beat or the broker is down" in words(dashboard(stack).get("/groups"))


def test_spend_says_that_the_daily_budget_holds_jobs_back(markets, make_stack, dashboard):
    stack = make_stack(markets.env("vast"), daily_budget_usd=0.001)
    markets.market("vast").add("0.30")
    stack.add(max_price=1)
    scan.scan_market(stack.client._runtime, "vast")
    assert "(GPUSCHED_DAILY_BUDGET_USD), so jobs wait" in words(dashboard(stack).get("/spend"))


def test_jobs_are_found_by_any_part_of_their_name(make_stack, dashboard):
    stack = make_stack()
    keys = {f"a_rather_long_key_{n}": [1] for n in range(4)} | {"last": [1, 2]}
    stack.add("echo {last}", name="Res_net", sweep=keys), stack.add(name="Resonet")
    web = dashboard(stack)

    found = words(web.get("/find?id=res_n", follow_redirects=True))

    assert "last=1" in found and "last=2" in found and "Resonet" not in found


def test_a_job_keeps_its_preemption_and_its_log_in_sight(make_stack, dashboard):
    stack = make_stack()
    runtime, web, job_id = stack.client._runtime, dashboard(stack), stack.add()
    with runtime.db.write() as session:
        for kind in ("preempted", *["checkpoint"] * 300):
            events.record(session, runtime.now(), kind, f"{kind} here", job_id)
    bar = b"".join(b"\r%d/1000 %b" % (n, b"#" * 100) for n in range(1001))
    runtime.artifacts.append_log(job_id, 1, 0, b"first\n" + bar)
    runtime.artifacts.append_log(job_id, 2, 0, b"second\n" + bar)

    page = words(web.get(f"/jobs/{job_id}"))

    assert "preempted here" in page
    assert re.search("attempt 1 --- first 1000/1000 #+ --- attempt 2 --- second 1000/1000", page)
    stack.client.cancel(job_id), control.prune_job(runtime, job_id)
    assert "deleted when GPUSCHED_RETENTION ran out" in words(web.get(f"/jobs/{job_id}"))


def test_removed_jobs_count_in_a_groups_cost_everywhere(make_stack, dashboard):
    stack = make_stack()
    runtime, group = stack.client._runtime, stack.add("echo {n}", sweep={"n": [1, 2]})
    first = stack.client.show(group)["jobs"][0]["id"]
    store_order(stack, runtime.now() - 3600, runtime.now(), rate="2")
    with runtime.db.write() as session:
        (order,) = orders.find(session, orders.ORDERS)
        order.attempt.job_id, order.attempt.group_id = first, group
    stack.client.remove(first)

    assert stack.client.show(group)["cost_usd"] == pytest.approx(2, abs=0.001)
    assert "Cost $2.00" in words(dashboard(stack).get(f"/jobs/{group}"))


def test_a_space_after_a_comma_is_no_part_of_a_login(make_stack, dashboard):
    web = dashboard(make_stack(web_basic_auth="a:x, b:y"))
    assert [web.get("/", auth=("b", word)).status_code for word in "yx"] == [200, 401]
