import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import requests

from gpusched.errors import InputError
from gpusched.plugin.testing import PUBLIC_KEY
from gpusched.providers.base import ProviderError
from gpusched.providers.rate_limits import NoRateLimiter
from gpusched.providers.vast.adapter import Vast
from gpusched.sandbox import MARKETS, Sandbox
from gpusched.sandbox.machines import EAGER_MACHINES
from gpusched.sandbox.market import SoldOut
from tests.support.sandbox import ssh
from tests.support.waiting import until


@pytest.fixture
def call(sandbox, market):
    def call(method, path, key=market.account.key, **options):
        headers = {"Authorization": f"Bearer {key}"}
        return requests.request(method, sandbox.url + path, headers=headers, timeout=60, **options)

    return call


@pytest.fixture
def create(market, call):
    host = market.add("0.30", stock=9)
    return lambda: call("PUT", f"/api/v0/asks/{host.id}/", json={"image": "ubuntu"})


@pytest.mark.parametrize("host", ["0.0.0.0", "", "192.0.2.1", "example.org"])
def test_it_refuses_any_address_but_loopback(tmp_path, host):
    with pytest.raises(InputError, match=r"^host:"):
        Sandbox(tmp_path, host=host)


def test_a_taken_port_is_a_users_mistake(sandbox, tmp_path):
    port = int(sandbox.url.rpartition(":")[2])
    with pytest.raises(InputError, match=r"^port:"), Sandbox(tmp_path, port=port):
        pass


def test_keys_are_checked_and_accounts_kept_apart(market, call, create, capfd):
    path = f"/api/v0/instances/{create().json()['new_contract']}/"
    other = market.open_account().key
    assert call("GET", "/api/v1/instances/", key="wrong").json()["error"] == "auth_error"
    assert call("GET", "/api/v1/instances/", key=other).json()["instances"] == []
    assert call("DELETE", path, key=other).status_code == 404
    assert len(call("GET", "/api/v1/instances/").json()["instances"]) == 1
    assert capfd.readouterr() == ("", "")


def test_an_instances_key_ends_that_instance_and_does_nothing_else(sandbox, call, create):
    first, second = create().json(), create().json()
    key = first["instance_api_key"]
    assert not call("GET", "/api/v1/instances/", key=key).ok
    assert not call("DELETE", f"/api/v0/instances/{second['new_contract']}/", key=key).ok
    assert call("DELETE", f"/api/v0/instances/{first['new_contract']}/", key=key).ok
    assert [rental.reason for rental in sandbox.ledger.rentals()] == ["self", ""]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("kind", "status"), [("429", 429), ("500", 500), ("html", 200)])
def test_a_fault_strikes_so_many_times_before_or_after(
    sandbox, market, create, kind, status, after
):
    market.fail("create", kind, times=2, after=after)
    replies = [create() for _ in range(3)]
    assert [reply.status_code for reply in replies] == [status, status, 200]
    assert ["new_contract" in reply.text for reply in replies] == [False, False, True]
    assert len(sandbox.ledger.live()) == (3 if after else 1)


def test_replies_are_lost_until_the_fault_is_cleared(sandbox, market, create):
    fault = market.fail("*", "lost", times=None)
    for _ in range(2):
        with pytest.raises(requests.ConnectionError):
            create()
    fault.clear()
    assert create().ok
    assert [call.status for call in sandbox.ledger.calls("vast", "create")] == [None, None, 200]
    assert len(sandbox.ledger.live()) == 3


def test_a_held_call_blocks_no_other(sandbox, market, call, create):
    fault = market.fail("create", "hold")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(create)
        until(lambda: fault.hits, what="the call")
        assert call("GET", "/api/v1/instances/").json()["instances"] == []
        fault.clear()
        assert reply.result().ok
    assert len(sandbox.ledger.live()) == 1


def test_a_delay_outlasts_a_timeout(sandbox, market):
    market.fail("balance", "delay", seconds=100)
    with pytest.raises(ProviderError, match="Timeout"):
        Vast(market.account.key, sandbox.url, NoRateLimiter(), 0.2).balance()


def test_rate_limits_are_scaled_and_recorded(sandbox, market, create):
    market.rate_scale = 100
    assert create().ok
    assert 300 < float(create().headers["Retry-After"]) <= 450
    market.rate_scale = 0
    assert create().ok
    assert [call.too_fast for call in sandbox.ledger.calls()] == [False, True, False]


def test_an_offer_is_sold_twice_only_when_asked(market):
    host = market.add("0.30")
    market.rent(market.account, host)
    with pytest.raises(SoldOut):
        market.rent(market.account, host)
    market.oversell = True
    market.rent(market.account, host)
    assert len(host.live) == 2


def test_listings_can_lag_and_skip(market):
    first, second = (market.rent(market.account, market.add("0.30")) for _ in range(2))
    first.listings_to_miss = 1
    assert market.listed(market.account) == [second]
    assert market.listed(market.account) == [first, second]
    market.listing_delay_s = 600
    assert market.listed(market.account) == []


def test_vast_bills_disk_from_start_to_end_and_rent_while_running(market):
    host = market.add(3600, disk_price=36, boot_s=0.2)  # $1 a second each, with 100 GB
    rental = market.rent(market.account, host, disk_gb=100)
    until(lambda: rental.bill().rent > 0.2, what="some rent")
    market.preempt(rental)
    rent, disk = rental.bill().rent, rental.bill().disk
    until(lambda: rental.bill().disk > disk + Decimal("0.2"), what="the disk to bill on")
    market.end(rental)
    bill = rental.bill()
    assert bill.rent == rent
    assert float(bill.rent) == pytest.approx(rental.stopped_at - rental.running_at, abs=1e-5)
    assert float(bill.disk) == pytest.approx(rental.ended_at - rental.created_at, abs=1e-5)
    assert market.account.balance == pytest.approx(10_000 - bill.total)


def test_clore_bills_its_fees_from_the_start(sandbox):
    clore = sandbox.market("clore")
    rental = clore.rent(clore.account, clore.add(3600, never_boots=True))
    until(lambda: rental.bill().rent > 0.1, what="some rent")
    clore.end(rental)
    seconds = rental.ended_at - rental.created_at
    assert rental.running_at is None
    assert float(sandbox.ledger.billed()) == pytest.approx(1.05 * seconds, abs=1e-5)
    rental.created_at -= 600
    assert rental.bill().creation_fee == Decimal("0.1")


def test_spending_empties_the_balance(market):
    market.set_balance("0.1")
    rental = market.rent(market.account, market.add(3600))
    until(lambda: rental.state == "stopped", what="the money to run out")
    assert rental.reason == "empty balance"


@pytest.mark.parametrize("ignored", [False, True])
def test_a_timer_ends_a_rental_unless_ignored_or_moved(market, boot, ignored):
    due, moved = boot(), boot()
    market.ignore_timers = ignored
    with market.lock:
        for rental in (due, moved):
            market.set_timer(rental, time.time() - 1)
        market.set_timer(moved, time.time() + 600)
    market.tick()
    assert (due.reason, moved.state) == ("" if ignored else "timer", "running")


def test_a_crowd_of_machines_costs_nothing_until_a_login(sandbox, market, tmp_path):
    host = market.add("0.30", stock=1000)
    for _ in range(EAGER_MACHINES):
        market.rent(market.account, host)
    for _ in range(100):
        last = market.rent(market.account, host, ssh_keys=[PUBLIC_KEY], onstart="touch started")
    market.tick()
    machines = Vast(market.account.key, sandbox.url, NoRateLimiter(), 60).machines()
    assert len({machine.access.ssh.port for machine in machines}) == EAGER_MACHINES + 100
    assert not (tmp_path / "sandbox").exists()
    assert ssh(tmp_path, last.ssh_port, "true").returncode == 0
    until((sandbox.home(last) / "started").exists, what="onstart")


def test_the_standalone_sandbox_serves_every_market_until_sigterm(tmp_path):
    code = (
        "import json, pathlib, sys; from gpusched.sandbox import serve;"
        "serve(pathlib.Path(sys.argv[1]), 0, lambda env: print(json.dumps(env), flush=True))"
    )
    argv = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            env = json.loads(server.stdout.readline())
            vast = Vast(env["VAST_API_KEY"], env["GPUSCHED_VAST_URL"], NoRateLimiter(), 60)
            offers = vast.offers([]).offers
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.communicate(timeout=60) == (b"", b"")
    assert server.returncode == 0
    assert {offer.gpu for offer in offers} >= {"RTX 4090", "H100"}
    assert {f"GPUSCHED_{name.upper()}_URL" for name in MARKETS} <= set(env)
