import re

import pytest
from click.testing import CliRunner

from gpusched.cli import gpusched, processes
from gpusched.errors import InputError
from gpusched.web import listening

PAGES = ("/", "/groups", "/prices", "/spend", "/providers", "/metrics")


@pytest.fixture
def nothing_starts(monkeypatch):
    """Should a refusal break, the test fails before any socket is opened."""
    monkeypatch.setattr(listening, "bind", lambda *_: pytest.fail("it would have listened"))
    monkeypatch.setattr(processes, "supervise", lambda *_: pytest.fail("it would have started"))


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
@pytest.mark.parametrize(
    ("command", "variable"), [("web", "GPUSCHED_WEB_BASIC_AUTH"), ("flower", "FLOWER_BASIC_AUTH")]
)
def test_an_open_address_needs_a_login(nothing_starts, command, variable, address):
    refusal = CliRunner().invoke(gpusched, [command, f"--address={address}"]).exception
    assert isinstance(refusal, InputError) and f"set {variable}=user:password" in str(refusal)


def test_start_refuses_it_too(nothing_starts):
    refusal = CliRunner(env={"FLOWER_ADDRESS": "0.0.0.0"}).invoke(gpusched, ["start"]).exception
    assert "set FLOWER_BASIC_AUTH" in str(refusal)


@pytest.mark.parametrize("logins", ["ada", "ada:", ":secret", "ada:sec,ret"])
def test_half_a_login_is_refused_also_from_the_env_file(nothing_starts, tmp_path, logins):
    (tmp_path / ".env").write_text(f"FLOWER_BASIC_AUTH={logins}")
    runner = CliRunner(env={"GPUSCHED_ENV_FILE": str(tmp_path / ".env")})
    assert "write it as user:password" in str(runner.invoke(gpusched, ["flower"]).exception)


def test_on_loopback_only_loopback_names_are_answered(make_stack, dashboard):
    web = dashboard(make_stack())
    for host in ("localhost", "LOCALHOST:8265", "127.0.0.1:1", "[::1]:8265"):
        assert web.get("/", headers={"Host": host}).status_code == 200
    for host in ("rebound.example", "127.0.0.1.example:8265", "localhost.example"):
        for path in ("/", "/metrics", "/healthz"):
            assert web.get(path, headers={"Host": host}).status_code == 400


def test_a_login_guards_all_but_the_health_check(make_stack, dashboard):
    web = dashboard(make_stack(web_basic_auth="ada:pä:ss,bob:word"), "0.0.0.0")
    for path in (*PAGES, "/jobs/a", "/find?id=a"):
        for login in (None, ("ada", "word"), ("ada", "")):
            refused = web.get(path, auth=login)
            assert refused.status_code == 401
            assert refused.headers["WWW-Authenticate"].startswith("Basic")
    for path in PAGES:
        named = {"Host": "gpus.example"}
        assert web.get(path, auth=("ada", "pä:ss"), headers=named).status_code == 200
    assert web.get("/", auth=("bob", "word")).status_code == 200
    assert web.get("/healthz").text == "ok\n"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/?page=0", 400),
        ("/?page=" + "9" * 30, 400),
        ("/?page=999", 200),
        ("/?status=<script>", 400),
        ("/?x=<script>&live=1", 200),
        ("/prices?span=forever", 400),
        ("/prices?gpu=<script>%00", 200),
        ("/jobs/missing", 404),
        ("/jobs/%00", 404),
        ("/find?id=<script>", 404),
        ("/find", 404),
    ],
)
def test_odd_requests_get_a_plain_answer_under_the_policy(make_stack, dashboard, path, status):
    answer = dashboard(make_stack()).get(path)
    assert answer.status_code == status
    assert "<script>" not in answer.text
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_with_no_users_nothing_can_be_changed(make_stack, dashboard):
    stack = make_stack()
    web, job_id = dashboard(stack), stack.add()
    for rule in web.application.url_map.iter_rules():
        path = re.sub("<.*>", "cancel", rule.rule.replace("<id>", job_id))
        assert web.post(path).status_code in (403, 405), path
    assert "/cancel" not in web.get(f"/jobs/{job_id}").text
