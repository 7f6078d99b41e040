"""`gpusched web` in Chromium, showing what a real worker did on the sandbox."""

import re
from decimal import Decimal
from types import SimpleNamespace

import pytest
import requests

from gpusched.sandbox import Sandbox
from tests.support.browser import chromium
from tests.support.stack import Stack
from tests.support.waiting import until
from tests.web.records import samples

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with (
        Sandbox(folder / "markets", markets=["vast"]) as markets,
        Stack(folder / "stack", markets.env(), daily_budget_usd=5) as stack,
    ):
        vast = markets.market("vast")
        hosts = [vast.add("0.40", gpu="RTX 4090", disk_price=Decimal(0)) for _ in range(3)]
        worker, web = stack.start(), stack.spawn("gpusched", "web", "--port=0")
        stack.client.add_alert("RTX 4090", "0.25")
        done = stack.add(
            f"echo '{MARKUP}'; printf '10%%\\r\\033[31m100%%\\n'",
            name=MARKUP,
            max_price=0.45,
            env={"TOKEN": "hush-hush"},
        )
        running = stack.add("sleep 600", name="long", max_price=0.45)
        sweep = stack.add("echo {n}", name="sweep", gpu="4090", max_price=0.3, sweep={"n": [1, 2]})
        stack.ended(done), stack.event(running, "started")
        for host in hosts:
            vast.set_price(host, "0.50")
        stack.until(sweep, lambda group: "$0.50/h" in group["jobs"][0]["reason"])
        (url,) = until(lambda: re.findall(r"http://\S+", web.log.read_text()), what=stack.logs)
        yield SimpleNamespace(
            markets=markets, stack=stack, worker=worker, url=url, done=done, sweep=sweep
        )


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, run):
    """Fails the test on a dialog, a console error, or a request to anywhere else."""
    mishaps = []
    with browser.new_context(base_url=run.url) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: mishaps.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(run.url) or mishaps.append(sent.url))
        page.goto("/")
        yield page
    assert not mishaps


def names(page):
    return page.locator("#jobs tbody td:nth-child(2) > a").all_inner_texts()


def test_jobs_say_why_they_wait_and_filter_by_status_and_group(page):
    assert names(page) == ["sweep n=2", "sweep n=1", "long", MARKUP]
    waiting = page.inner_text("#waiting")
    assert "cheapest RTX 4090 is $0.50/h, limit $0.30" in waiting and "1 like it" in waiting
    assert "of $5.00 daily budget" in page.inner_text(".tiles")

    page.click("text=running 1")
    assert names(page) == ["long"]

    page.click("text=Groups")
    assert "2 pending" in page.inner_text("tbody")
    page.click("text=sweep")
    assert names(page) == ["sweep n=2", "sweep n=1"]


def test_a_job_shows_its_timeline_orders_and_log_as_text(page, run):
    page.fill("[name=id]", run.done[:8])
    with page.expect_navigation():
        page.keyboard.press("Enter")

    assert page.inner_text("h1") == f"{MARKUP} completed"
    assert page.inner_text("#log pre") == f"{MARKUP}\n100%\n"
    kinds = page.locator("#timeline b").all_inner_texts()
    assert (kinds[:3], kinds[-1]) == (["queued", "matched", "rented"], "completed")
    order = page.inner_text(".order")
    assert "at $0.40/h" in order and "whole-run score of $" in order and "compute" in order
    assert "TOKEN" in page.content() and "hush-hush" not in page.content()


def test_machines_show_what_they_are_doing(page, run):
    (machine,) = run.stack.client.machines()["machines"]
    page.click("nav >> text=Machines")

    row = page.inner_text("#machines tbody tr")
    assert (
        machine["id"] in row
        and "busy" in row
        and "1 of 1\N{MULTIPLICATION SIGN} RTX 4090" in row
        and "$0.40/h" in row
    )
    page.click("#machines tbody a")
    assert page.inner_text("h1") == "long running"


def test_limits_are_drawn_to_the_scale_of_the_prices(page):
    page.click("text=Prices")

    def box(selector):
        return page.locator(selector).evaluate("e => [e.getBBox().y, e.getBBox().height]")

    at_50, ten_cents = box(".line.on-demand")
    assert ten_cents > 10
    assert box(".limit path")[0] == pytest.approx(at_50 + 2 * ten_cents, abs=0.5)
    assert box(".alert path")[0] == pytest.approx(at_50 + 2.5 * ten_cents, abs=0.5)
    labels = page.locator(".rule text").all_text_contents()
    assert labels == ["2 waiting, $0.30", "alert, $0.25"]


def test_follows_the_colour_scheme_and_fits_a_phone(page, run):
    def brightness():
        return int(
            page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
        )

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50

    page.set_viewport_size({"width": 390, "height": 800})
    pages = ("/", "/groups", "/machines", "/prices", "/spend", "/providers")
    for path in (*pages, f"/jobs/{run.done}"):
        assert page.goto(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path


def test_a_failing_market_shows_in_its_health_and_the_metrics(page, run):
    def metrics():
        return samples(requests.get(f"{run.url}/metrics").text)

    def health():
        page.goto("/providers")
        return page.inner_text("#providers .badge")

    until(lambda: health() == "healthy")
    before = metrics()
    assert (before["jobs pending"], before["jobs running"], before["workers"]) == (2, 1, 1)
    assert before["usd_per_hour vast"] >= 0.4 and before["spent_today_usd vast"] > 0

    fault = run.markets.market("vast").fail("list", "500", times=None)
    until(lambda: health() == "failing")
    assert metrics()["provider_errors_total vast"] > before["provider_errors_total vast"]
    fault.clear()


def test_no_page_calls_a_provider(page, run):
    run.worker.kill(), run.worker.wait()
    until(lambda: page.goto("/providers") and page.inner_text("#providers .badge") != "healthy")
    calls = len(run.markets.ledger.calls())

    for path in ("/", "/prices", "/spend", "/providers", f"/jobs/{run.done}", f"/jobs/{run.sweep}"):
        assert page.goto(path).ok
    assert requests.get(f"{run.url}/metrics").ok

    assert len(run.markets.ledger.calls()) == calls
    assert "no worker is up" in page.inner_text("#jobs")
