import json
from dataclasses import replace

import pytest
import requests

from gpusched.providers.recording import Exchange
from gpusched.providers.redaction import redact
from tests.support.needs import reference
from tests.support.transcripts import replayed

KEY = "the-key"


def recorded(reply, path="/v1/things", status=200, sent=None):
    response = requests.Response()
    response.status_code = status
    response.headers.update({"Set-Cookie": "session=hidden", "X-RateLimit-Remaining": "7000"})
    response._content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
    headers = {"Authorization": f"Bearer {KEY}"}
    exchange = Exchange("vast", "GET", path, None, sent, headers, response)
    return redact(exchange, "ssh-ed25519 AAAAours", ["acme-research"])


@pytest.mark.parametrize(
    "private",
    [
        KEY,
        "203.0.113.9",
        "2001:db8::8a2e:7334",
        "ssh4.example.com",
        "ada@example.org",
        "acme-research",
        "415926535897",
        "$41.59",
        "rpa_0123456789ABCDEFGHIJKLMNOP",
    ],
)
def test_messages_keep_their_words_and_lose_what_is_private(private):
    message = f"refused for {private}: GPU conflict"
    for reply in ({"msg": message}, {"errors": [message]}, message):
        text = json.dumps(recorded(reply, status=400))
        assert private not in text and "GPU conflict" in text


def test_a_password_is_masked_in_its_field_and_in_a_message():
    reply = {"ssh_password": "hunter-two", "msg": "log in with hunter-two, or password: sesame"}
    text = json.dumps(recorded(reply, sent={"image_login": "-u ada -p opensesame"}))
    assert "hunter" not in text and "sesame" not in text


def test_an_unknown_field_keeps_its_name_and_type_but_not_its_text():
    reply = {"id": 7, "dph_total": 0.31, "new": ["Ada Lovelace"], "user_id": 4159, "ok": True}
    assert recorded(reply)["json"] == {
        "id": 7,
        "dph_total": 0.31,
        "new": ["redacted.invalid"],
        "user_id": 1,
        "ok": True,
    }


def test_all_that_is_inside_a_field_about_the_account_is_masked():
    reply = {"owner": {"id": 4159, "name": "Ada"}, "metadata": {"totals": {"totalAmount": 41.59}}}
    assert recorded(reply)["json"] == {
        "owner": {"id": 1, "name": "redacted.invalid"},
        "metadata": {"totals": {"totalAmount": 1}},
    }


def test_a_reply_about_the_account_keeps_only_whether_there_are_funds():
    reply = {"id": 4159, "name": "Ada", "credit": 41.59, "balance": "0.00", "spend": "26.5"}
    assert recorded(reply, "/api/v0/users/current/")["json"] == {
        "id": 1,
        "name": "redacted.invalid",
        "credit": 1,
        "balance": "0",
        "spend": "1",
    }


@pytest.mark.parametrize(
    "body",
    ["<html>Hello, Ada</html>", '{"name": "Ada", ', "[" * 100_000],
    ids=["page", "cut", "deep"],
)
def test_a_body_that_cannot_be_parsed_is_left_out(body):
    assert "Ada" not in (text := recorded(body)["text"]) and "[" not in text


def test_only_headers_that_steer_an_adapter_are_kept():
    assert recorded({})["headers"] == {"X-RateLimit-Remaining": "7000"}


def test_times_survive_and_page_tokens_stay_distinct():
    first, second = (
        recorded({"createdAt": "2026-12-26T09:44:26.5+00:00", "next_token": token})["json"]
        for token in ("account-4159-a", "account-4159-b")
    )
    assert first["createdAt"] == "2026-12-26T09:44:26.5+00:00"
    assert first["next_token"] != second["next_token"] and "account" not in first["next_token"]


SAMPLES = {
    "vast": {"POST /api/v0/bundles/": "search_asks"},
    "clore": {"GET /v1/marketplace": "marketplace", "GET /v1/renter_fees": "renter_fees"},
    "shadeform": {"GET /v1/instances/types": "instances_types"},
}


@pytest.mark.parametrize("name", SAMPLES)
def test_real_replies_give_the_same_offers_once_redacted(name):
    redacted, whole = [], []
    for request, sample in SAMPLES[name].items():
        method, path = request.split()
        reply = json.loads(reference(f"samples/{name}/{sample}.json").read_text())
        # With the whole quota left, since how much a search may use depends on the time of day.
        redacted.append(recorded(reply, path) | {"method": method, "headers": {}})
        whole.append(redacted[-1] | {"json": reply})

    def offers(calls):
        with replayed({"provider": name, "calls": calls}) as adapter:
            return [replace(offer, address=None) for offer in adapter.offers([]).offers]

    assert offers(redacted) == offers(whole) != []


def test_a_call_with_an_escaped_path_is_replayed():
    path = "/v2/pods/a%20pod"
    call = recorded({"id": "a pod", "name": "ours", "status": "EXITED"}, path)
    with replayed({"provider": "runpod", "calls": [call]}) as adapter:
        assert adapter.machine("a pod").state == "stopped"
