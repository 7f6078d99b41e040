"""Signing in to the dashboard, and changing jobs there."""

import os
import re

import pytest
import requests

from gpusched.services.sign_in import MOST_FAILURES
from gpusched.web.app import make_app
from tests.support.browser import chromium
from tests.support.waiting import until

OPEN = {"static", "healthz", "sign_in.sign_in"}


def signed_in(user):
    session = requests.Session()
    page = session.post(f"{user.server.url}/sign-in", {"token": f" {user.token}\n"})
    return session, re.search(r'name="form_token" value="(\w+)"', page.text)[1]


def pages(server, job_id):
    """Every page that can be read, from the route table."""
    for rule in make_app(server.stack.client._runtime, "").url_map.iter_rules():
        if rule.endpoint not in OPEN and "GET" in rule.methods:
            path = re.sub("<any.*>", "cancel", rule.rule.replace("<id>", job_id))
            yield server.url + path + "?id=private" * (path == "/find")


def test_every_page_needs_a_sign_in_and_shows_a_member_only_their_own(make_server, markets):
    markets.market("vast").add("0.30")
    server = make_server(markets.env("vast"))
    ada, bob, boss = server.user("ada"), server.user("bob"), server.user("boss", admin=True)
    server.stack.start()
    job_id = ada.add("sleep 600", name="private-job", max_price=1)
    ada.add("echo {n}", name="private-sweep", sweep="n=1,2", max_price=0.011)
    ada.client.add_alert("4090", 0.123)
    ada.event(job_id, "started")
    own, other, admin = (signed_in(each)[0] for each in (ada, bob, boss))

    for url in pages(server, job_id):
        assert requests.get(url).status_code == 401
        seen = other.get(url)
        assert not re.search(r"private-|\$0\.123|\$0\.011", seen.text), url
        assert job_id not in seen.text or seen.status_code == 404
        is_for_admins = url.endswith(("/providers", "/metrics"))
        assert own.get(url).status_code == (403 if is_for_admins else 200), url
        assert admin.get(url).status_code == 200, url
    assert "private-sweep" in own.get(f"{server.url}/groups").text
    assert re.search(r"Running, in the whole team</span><strong>1<", other.get(server.url).text)
    scrape = {"Authorization": f"Bearer {boss.token}", "Host": "gpus.example"}
    assert "gpusched_jobs" in requests.get(f"{server.url}/metrics", headers=scrape).text


def test_a_change_needs_the_sessions_own_form_and_a_basic_login_only_reads(make_server):
    server = make_server(web_basic_auth="old:password")
    ada, bob = server.user("ada"), server.user("bob")
    job_id = ada.add()
    url, login = f"{server.url}/jobs/{job_id}", ("old", "password")
    (session, form), (other, others_form) = signed_in(ada), signed_in(bob)

    read_only = requests.get(url, auth=login)
    assert read_only.ok and "/cancel" not in read_only.text
    assert requests.get(url).headers["WWW-Authenticate"].startswith("Basic")
    refused = [
        session.post(f"{url}/cancel"),
        session.post(f"{url}/cancel", {"form_token": others_form}),
        session.post(
            f"{url}/cancel", {"form_token": form}, headers={"Sec-Fetch-Site": "same-site"}
        ),
        requests.post(f"{url}/cancel", {"form_token": form}, auth=login),
        other.post(f"{url}/cancel", {"form_token": others_form}),
        session.post(f"{url}/cancel", {"form_token": form, "more": "x" * 2000}),
        server.call("GET", "/me", session.cookies["gpusched_session"]),
    ]
    assert [each.status_code for each in refused] == [403, 403, 403, 403, 404, 413, 401]
    assert session.get(f"{url}/cancel").ok and ada.client.show(job_id)["status"] == "pending"

    assert "cancelled by ada" in session.post(f"{url}/cancel", {"form_token": form}).text
    server.backend.revoke_token("ada", ada.token_id)
    assert session.get(url).status_code == 401
    cookies = dict(other.cookies)
    other.post(f"{server.url}/sign-out", {"form_token": others_form})
    assert requests.get(server.url, cookies=cookies).status_code == 401
    for _ in range(MOST_FAILURES):
        requests.get(url, auth=("old", "guess"))
    assert requests.get(url, auth=login).status_code == 429


def test_removing_the_last_user_does_not_open_the_dashboard(make_server):
    server = make_server()
    assert requests.get(server.url).ok
    server.user("ada"), server.backend.remove_user("ada")
    assert requests.get(server.url).status_code == 401


@pytest.mark.slow
def test_in_a_browser_a_member_signs_in_cancels_and_retries_a_group(make_server):
    server = make_server()
    ada = server.user("ada")
    group = ada.add("echo {n}", name="tuning", sweep="n=1,2", max_price=1)

    def look(name):
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        if folder := os.environ.get("GPUSCHED_TEST_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png")

    with chromium() as browser:
        page = browser.new_page(base_url=server.url, viewport={"width": 390, "height": 600})
        page.goto("/")
        for token in ("gps_wrong", ada.token):
            look("sign-in")
            page.fill("#token", token)
            page.click("button.button")
        assert page.evaluate("document.cookie") == ""
        page.goto("/jobs/tuning")
        look("group")
        page.click("a.cancel")
        look("confirm")
        assert "2 waiting jobs" in page.inner_text("main")
        assert ada.client.show(group)["status"] == "pending"
        page.click("text=Yes, cancel")
        until(lambda: ada.client.show(group)["counts"]["cancelled"] == 2)
        page.click("a.retry")
        page.click("text=Yes, retry")
        until(lambda: ada.client.show(group)["counts"]["pending"] == 2)
        page.click("text=Sign out ada")
        page.wait_for_selector("#token")
