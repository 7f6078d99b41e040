"""What holds for every route. The cases come from the route table, so none can be forgotten."""

import hashlib
import json
import re
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.routing import APIWebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gpusched import InputError, protocol
from gpusched.api.app import ROUTES
from gpusched.sandbox import Sandbox
from gpusched.services.sign_in import MOST_FAILURES
from tests.support.stack import Stack
from tests.support.team import Server
from tests.support.waiting import until
from tests.team.openapi import document

ROOT = Path(__file__).parents[2]
PART = b"what ada uploaded"
OPERATIONS = [
    (method, route.path.removeprefix(protocol.PREFIX))
    for route in ROUTES
    for method in (["WEBSOCKET"] if isinstance(route, APIWebSocketRoute) else route.methods)
]
BODIES = {
    "POST /jobs": {"job": {"command": "true", "after": "private-name"}},
    "POST /offers": {"job": {"max_price": 1}},
    "POST /alerts": {"gpu": "4090", "max_price": 0.1},
    "POST /users": {"name": "eve", "admin": True},
    "PATCH /users/{user}": {"admin": True},
    "POST /users/{user}/tokens": {},
    "PUT /secrets/{name}": {"value": "bob's own"},
    "PUT /blobs/{blob}": {
        "parts": [{"sha256": hashlib.sha256(PART).hexdigest(), "size": len(PART)}]
    },
}
# These answer a member with what is their own or public. Every other route must refuse.
ANSWER_A_MEMBER = {
    *("GET /jobs", "GET /names", "GET /tasks/{task_id}", "GET /machines", "GET /costs"),
    *("GET /events", "GET /alerts", "GET /me", "GET /secrets", "GET /prices", "POST /offers"),
    *("POST /alerts", "PUT /secrets/{name}", "DELETE /secrets/{name}"),
    "GET /blobs/{blob}/parts/{sha256}",
}
QUERIES = {"/events": {"after": 0}, "/blobs/{blob}/parts/{sha256}": {"size": len(PART)}}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Ada has a job running on a rental, an alert, a secret and part of an upload."""
    folder = tmp_path_factory.mktemp("team")
    with (
        Sandbox(folder / "markets", markets=["vast"]) as markets,
        Stack(folder / "stack", markets.env()) as stack,
        Server(stack) as server,
    ):
        markets.market("vast").add("0.30")
        ada, bob, gone = server.user("ada"), server.user("bob"), server.user("gone", admin=True)
        server.backend.revoke_token("gone", gone.token_id)
        ada.call("PUT", "/secrets/PRIVATE", json={"value": "private-value"})
        stack.start()
        job_id = ada.add("echo private-log; sleep 999", name="private-name", max_price=1)
        until(lambda: ada.log(job_id), what=stack.logs)
        values = {
            **dict.fromkeys(("/jobs/{id}", "{task_id}"), job_id),
            "/machines/{id}": ada.client.machines()["machines"][0]["id"],
            "/alerts/{id}": ada.client.add_alert("4090", 0.123)["id"],
            "{user}": "ada",
            "{token_id}": ada.token_id,
            "{name}": "PRIVATE",
            "{port}": "80",
            "{blob}": "a" * 40,
            "{sha256}": hashlib.sha256(PART).hexdigest(),
        }
        assert ada.call("PUT", fill("/blobs/{blob}/parts/{sha256}", values), data=PART).ok
        yield SimpleNamespace(
            server=server, ada=ada, bob=bob, gone=gone, job_id=job_id, values=values
        )


def fill(route, values):
    for place, value in values.items():
        route = route.replace(place, re.sub(r"\{\w+\}", value, place))
    assert "{" not in route, "give the new parameter a value that belongs to ada"
    return route


def attempt(team, method, route, token, headers=None):
    """The status and the body."""
    path = fill(route, team.values)
    if method == "WEBSOCKET":
        url = f"ws://127.0.0.1:{team.server.port}{protocol.PREFIX}{path}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with pytest.raises(InvalidStatus) as refusal, connect(url, additional_headers=headers):
            pass
        return refusal.value.response.status_code, refusal.value.response.body.decode()
    body, query = BODIES.get(f"{method} {route}"), QUERIES.get(route) if method == "GET" else None
    reply = team.server.call(method, path, token, headers, json=body, params=query)
    return reply.status_code, reply.text


@pytest.mark.parametrize(("method", "route"), OPERATIONS)
def test_a_route_refuses_no_token_a_revoked_one_and_another_members(team, method, route):
    for token in (None, "gps_unknown", team.gone.token):
        status, body = attempt(team, method, route, token)
        assert status in (401, 429) and json.loads(body)["code"] in (
            "not_signed_in",
            "too_many_failures",
        )

    status, body = attempt(team, method, route, team.bob.token)

    if f"{method} {route}" in ANSWER_A_MEMBER:
        assert status in (200, 404) if method == "DELETE" else status == 200, body
        private = (team.job_id, "private-", "0.123", '"is_stored":true', '"was_stored":true', "ada")
        assert [word for word in private if word in body] == []
    elif route.startswith("/blobs"):  # his own folder has no such part, and he sent none
        assert status in (400, 409), body
    else:
        assert json.loads(body)["code"] in ("forbidden", "not_found"), body
    job = team.ada.client.show(team.job_id)
    assert (job["status"], job["orders"][0]["end_reason"]) == ("running", None)
    assert team.ada.client.alerts()["alerts"] and team.ada.client._backend.secrets()["secrets"]


def test_a_member_sees_the_totals_and_no_name_or_prefix_of_anothers_job(team):
    view = team.bob.client.status()
    assert (view["jobs"], view["counts"]["running"], view["own_counts"]["running"]) == ([], 1, 0)
    assert "everyone's: 1 running" in team.bob.cli("status").stdout
    for id in ("private-name", team.job_id[:4]):
        for use in (team.bob.client.show, team.bob.client.status, team.bob.client.wait):
            with pytest.raises(InputError, match="no job or group"):
                use(id)
        with pytest.raises(InputError, match="no job or group"):
            team.bob.add(inputs=[{"job": id, "src": "."}])
    taken = team.bob.call("POST", "/jobs", json={"job": {"command": ":"}, "task_id": team.job_id})
    assert taken.json()["field"] == "task_id" and "private-name" not in taken.text


def test_with_no_users_the_api_refuses_everything(make_server):
    server = make_server()
    for method, route in [*OPERATIONS[:3], ("GET", "/openapi.json"), ("GET", "/nothing")]:
        reply = server.call(method, route, "gps_any")
        assert reply.status_code == 401 and "gpusched users add" in reply.json()["error"]


def test_failed_sign_ins_are_limited_and_lock_nobody_else_out(make_server):
    ada = (server := make_server()).user("ada")
    replies = [server.call("GET", "/me", f"gps_{n}") for n in range(MOST_FAILURES + 1)]
    assert [each.status_code for each in replies] == [401] * MOST_FAILURES + [429]
    assert replies[-1].headers["Retry-After"] == "60"
    assert ada.call("GET", "/me").json()["name"] == "ada"


def files(*listed):
    return {"job": {"command": ":", "inputs": "."}, "inputs": [{"files": list(listed)}]}


LARGE = {"size": 1 << 49, "blob": "b" * 40}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"{", "body"),
        (b"[]", "body"),
        ({}, "job"),
        ({"job": {"command": ":"}, "jobs": 1}, "jobs"),
        ({"job": {"command": ":", "max_price": "cheap"}}, "max_price"),
        ({"job": {"command": "a\0b"}}, "command"),
        ({"job": {"command": ":", "inputs": "/etc/hostname"}}, "inputs"),
        (
            {"job": {"command": ":"}, "runs": [{"name": "a", "command": ":", "subfolder": "../a"}]},
            "runs.subfolder",
        ),
        *(
            (files({"path": path}), "inputs.files.path")
            for path in ("../a", "/a", "a/../../b", "a//b", ".", "", "a\0", "\ud800")
        ),
        (files({"path": "a", "kind": "link", "target": "/etc"}, {"path": "a/b"}), "inputs"),
        (files({"path": "a", "size": 1, "blob": "../../jobs/x/log"}), "inputs.files.blob"),
        (files({"path": "a", "size": 1}), "files"),
        (files({"path": "a", "size": 1, "offset": 5, "blob": "b" * 40}), "files"),
        (files({"path": "a", **LARGE}), "inputs"),
    ],
)
def test_a_bad_submission_names_its_field_and_adds_nothing(team, body, field):
    data = body if isinstance(body, bytes) else json.dumps(body)
    reply = team.bob.call("POST", "/jobs", data=data, headers={"Content-Type": "application/json"})

    assert (reply.status_code, reply.json()["field"]) == (400, field), reply.text
    assert team.bob.client.status()["jobs"] == []


@pytest.mark.parametrize(
    ("route", "most"),
    [
        ("POST /alerts", protocol.MOST_REQUEST_BYTES),
        ("POST /jobs", protocol.MOST_JOB_REQUEST_BYTES),
        (f"PUT /blobs/{'a' * 40}/parts/{'a' * 64}", protocol.MOST_PART_BYTES),
    ],
)
def test_a_body_past_the_limit_is_refused_before_it_is_sent(team, route, most):
    method, path = route.split()
    with socket.create_connection(("127.0.0.1", team.server.port), 60) as link:
        head = f"{method} {protocol.PREFIX}{path} HTTP/1.1\r\nHost: a\r\nContent-Length: {most + 1}"
        link.sendall(f"{head}\r\nAuthorization: Bearer {team.bob.token}\r\n\r\n".encode())
        assert link.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_body_of_no_stated_size_is_cut_off_at_the_limit(team):
    reply = team.bob.call("POST", "/alerts", data=iter([b" " * protocol.MOST_REQUEST_BYTES, b"{}"]))
    assert (reply.status_code, reply.json()["error"]) == (413, "body: is over the limit of 1 MiB")


def test_a_misspelt_parameter_is_not_ignored(team):
    reply = team.bob.call("GET", "/jobs", params={"limt": 1})
    assert (reply.status_code, reply.json()["field"]) == (400, "limt")


@pytest.mark.parametrize(
    ("levels", "words"), [("0-0", "client is too old"), ("7-9", "upgrade the server")]
)
def test_releases_that_cannot_work_together_say_which_to_upgrade(team, levels, words):
    reply = team.bob.call("GET", "/me", headers={protocol.LEVELS_HEADER: levels})
    assert reply.status_code == 426 and words in reply.json()["error"]


def test_a_newer_client_works_until_it_needs_what_the_server_lacks(team, monkeypatch):
    monkeypatch.setattr(protocol, "LEVEL", protocol.LEVEL + 1)
    backend = team.server.user("newer").client._backend

    assert backend.me()["name"] == "newer"
    for use in (lambda: backend._get("later"), lambda: backend._get("me", later=1)):
        with pytest.raises(InputError, match=r"server \(.*\) is older than this client"):
            use()


def test_the_published_document_is_the_served_one(team):
    written = json.loads((ROOT / "docs/openapi.json").read_text())
    assert written == document(), "python -m tests.team.openapi > docs/openapi.json"
    assert team.server.call("GET", "/openapi.json").json() == written


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(make_server, tmp_path):
    """It runs as an admin, so that it gets past the checks of permission."""
    server = make_server(production=True)
    admin, _ = server.user("a-long-name-for-the-admin", admin=True), server.user("0")
    admin.call("POST", "/jobs", json={"job": {"command": "true"}, "task_id": "0"})
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"

    done = subprocess.run(
        [
            *("schemathesis", "run", f"{server.url}{protocol.PREFIX}/openapi.json"),
            *("--header", f"Authorization: Bearer {admin.token}", "--checks", checks),
            *("--phases=examples,fuzzing", "--max-examples=10", "--generation-deterministic"),
            f"--request-timeout={2 * protocol.LONGEST_LOG_WAIT_S}",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr + server.stack.logs()
    assert re.search(r"\d{3,} generated", done.stdout), done.stdout
