"""A sweep's curves and table in Chromium, on SQLite, and on PostgreSQL with Redis and S3."""

import os
import re

import pytest

from tests.support.browser import chromium
from tests.support.waiting import until

pytestmark = pytest.mark.slow
SMALLEST_LABEL = """() => Math.min(...[...document.querySelectorAll('.chart text')]
    .map(each => each.getBoundingClientRect().height).filter(Boolean))"""
COSTS_IN_SIGHT = """() => [...document.querySelectorAll('td.amount')]
    .every(each => each.getBoundingClientRect().right <= 390)"""


def test_curves_sorting_refresh_and_a_phone(markets, make_stack, production, request):
    s3 = request.getfixturevalue("s3") if production else None
    env, store = (s3.env, {"storage_url": s3.url}) if s3 else ({}, {})
    stack = make_stack(markets.env("vast") | env, production, scan_interval=3, **store)
    markets.market("vast").add("0.30")
    stack.start()
    web = stack.spawn("gpusched", "web", "--port=0")
    command = """awk 'BEGIN { for (n = 1; n < 30; n++) print "step", n, "loss", {lr} + 1 / n }'"""
    sweep = {"sweep": {"lr": ["0.5", "1e-1", "2"]}, "goal": "min loss", "max_running": 1}
    group = stack.add(command, name="fit", max_price=1, **sweep)
    stack.ended(group, 150)
    (url,) = until(lambda: re.findall(r"http://\S+", web.log.read_text()), what=stack.logs)

    with chromium() as browser:
        page = browser.new_page(base_url=url)
        page.clock.install()

        def order():
            return page.locator("#results td:nth-child(4)").all_inner_texts()

        page.goto(f"/jobs/{group}")
        assert order() == ["1e-1", "0.5", "2"] and page.locator(".curves .line").count() == 3
        page.click("#results th >> text=lr"), page.click("#results th >> text=lr")
        assert order() == ["2", "0.5", "1e-1"]
        page.click("#results td a")
        assert "step 29 loss 2.03448" in page.inner_text("#log")
        assert page.locator(".curves .line").get_attribute("d").count("L") == 28
        paths = [page.url, f"/jobs/{group}", "/", "/groups", "/machines", "/prices", "/spend"]

        page.click("#refresh"), page.click("nav >> text=Jobs")
        page.fill("[name=id]", "half typed")
        stack.add(name="newcomer")
        until(lambda: page.clock.run_for(5000) or "newcomer" in page.inner_text("#jobs"))
        assert page.input_value("[name=id]") == "half typed"

        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            for number, path in enumerate(paths):
                page.goto(path)
                if folder := os.environ.get("GPUSCHED_TEST_SCREENSHOTS"):
                    page.screenshot(path=f"{folder}/{width}-{number}.png", full_page=True)
                assert page.evaluate("document.documentElement.scrollWidth") == width, path
                assert page.evaluate(SMALLEST_LABEL) >= 10, path
                assert width > 390 or page.evaluate(COSTS_IN_SIGHT), path
