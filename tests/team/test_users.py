"""Tokens, logins, and what a member's job may use."""

import os
import re
import socket
import subprocess

import pytest

from gpusched import Client, InputError, ServiceError
from gpusched.client.login import server_url
from gpusched.errors import Forbidden, GpuschedError
from tests.support.waiting import until
from tests.support.web import TOKEN, web_server


def stored_bytes(stack):
    return b"".join(path.read_bytes() for path in stack.home.rglob("*") if path.is_file())


def test_a_first_user_logs_in_and_a_token_ends_when_it_is_revoked_or_expires(
    make_server, make_stack
):
    server, laptop = make_server(), make_stack()
    made = server.stack.json("users", "add", "ada", "--daily-budget", "$5")
    assert "not known" in laptop.cli("login", server.url, input="gps_typo", code=2).stderr

    laptop.cli("login", f" 127.0.0.1:{server.port}/api/v1/", input=f"\ufeff {made['token']} \r\n")

    assert laptop.json("show", laptop.json("add", "--command=true")["id"])["owner"] == "ada"
    assert [(p.name, p.stat().st_mode & 0o777) for p in laptop.home.iterdir()] == [
        ("login.json", 0o600)
    ]
    assert made["token"].encode() not in stored_bytes(server.stack)
    for local_only in ("doctor", "reap", "migrate", "start", "worker", "web", "queue true"):
        refused = laptop.cli(*local_only.split(), code=2)
        assert "works only on the computer that has the database" in refused.stderr
    assert os.listdir(laptop.home) == ["login.json"]
    assert "only an admin" in laptop.cli("users", "tokens", "ada", "--new", code=2).stderr
    with pytest.raises(InputError, match="no token for"):  # so the stored one goes nowhere else
        Client(home=laptop.home, api_url="http://127.0.0.1:9")

    laptop.cli("users", "tokens", "ada", "--revoke", made["token_id"])
    assert "token is revoked" in laptop.cli("status", code=2).stderr
    brief = server.stack.json("users", "tokens", "ada", "--new", "--expires=0.2s")["token"]
    until(lambda: "expired" in server.call("GET", "/me", brief).text)
    states = [each["state"] for each in server.stack.json("users", "tokens", "ada")["tokens"]]
    assert states == ["revoked", "expired"]
    laptop.cli("logout")
    assert laptop.json("status")["jobs"] == []


def test_users_are_listed_changed_and_removed_and_the_history_says_by_whom(make_server):
    server = make_server()
    boss, ada = server.user("boss", admin=True), server.user("ada", daily_budget_usd=5)
    earlier, job_id = server.stack.add(name="same"), ada.add(name="same", max_price=1)
    ada.call("PUT", "/secrets/A", json={"value": "a value"})

    changed = boss.json(
        "users", "set", "ada", "--daily-budget=none", "--max-machines=2", "--pools=local"
    )
    assert (changed["daily_budget_usd"], changed["max_machines"], changed["pools"]) == (
        None,
        2,
        ["local"],
    )
    assert boss.json("users", "set", "ada", "--pools=none")["pools"] == []
    for mistake, words in (
        ("add Ada", "lower-case"),
        ("add default", "default"),
        ("add ada", "exists"),
        ("set ada --pools=vast", "no pool"),
        ("set ada", "nothing to change"),
        ("set ada --urls=/etc", "not a URL"),
        ("set ada --monthly-budget=-1", "negative"),
    ):
        assert words in boss.cli("users", *mistake.split(), code=2).stderr
    assert re.search(r"ada +member .* 2 ", boss.cli("users", "list").stdout)
    assert re.search("OWNER.*default.*ada", boss.cli("status").stdout, re.S)
    assert server.stack.client.show("same")["id"] == earlier  # one's own name wins
    boss.client.cancel(job_id), ada.client.retry(job_id)
    assert boss.json("users", "remove", "ada")["cancelled"] == [job_id]

    assert [event["message"] for event in boss.client.show(job_id)["events"]] == [
        "queued by ada",
        "cancelled by boss",
        "waiting again: retried by ada",
        "cancelled by boss",
    ]
    history = [event["message"] for event in boss.client.events(history=True, timeout=0)]
    assert {"ada was removed by boss", "A was set by ada"} <= set(history)
    back = server.user("ada")
    assert ada.call("GET", "/me").status_code == 401
    assert back.client._backend.secrets() == {"secrets": []}


def test_a_token_goes_over_plain_http_only_to_loopback_or_when_allowed(tmp_path):
    settings = {"home": tmp_path / "home", "api_url": "http://gpus.invalid", "api_token": "gps_a"}
    with pytest.raises(InputError, match="unencrypted"):
        Client(**settings)
    Client(**settings, api_allow_http=True)
    assert server_url("Gpus.invalid/") == "https://gpus.invalid"
    for wrong in ("ftp://gpus.invalid", "https://ada:word@gpus.invalid", "http://[", ""):
        with pytest.raises(InputError, match="must look like"):
            server_url(wrong)
    with pytest.raises(ServiceError, match=r"127\.0\.0\.1:9 does not answer: Connection refused$"):
        Client(**settings | {"api_url": "127.0.0.1:9"}).add(command="true")
    assert not (tmp_path / "home").exists()


def test_each_job_gets_its_owners_secrets_and_only_shared_ones_of_the_workers(make_server):
    of_workers = {"GPUSCHED_SECRET_TEAM": "team-value", "GPUSCHED_SECRET_ROOT": "root-value"}
    server = make_server(of_workers, local_gpus="0 1")
    ada, bob = server.user("ada", pools="local", secrets="TEAM"), server.user("bob", pools="local")
    ada.cli("secrets", "set", "HF", input="ada-value\n")
    server.stack.start()
    show = 'echo "$HF"; echo "$HF $TEAM $ROOT $GPUSCHED_SECRET_ROOT" | tr a-z A-Z'

    theirs = [(ada, ["HF", "TEAM"]), (ada, ["ROOT"]), (bob, ["HF"]), (bob, ["TEAM"])]
    ended = [user.ended(user.add(show, secrets=names)) for user, names in theirs]

    assert ada.log(ended[0]["id"]) == "*********\nADA-VALUE TEAM-VALUE  \n"
    assert [job["reason"].partition(";")[0] for job in ended[1:]] == [
        "ada has no secret ROOT",
        "bob has no secret HF",
        "bob has no secret TEAM",
    ]
    bob.cli("secrets", "set", "ROOT", input="bobs-own\n")
    guess = bob.ended(bob.add("echo root-value $ROOT", secrets="ROOT"))
    assert bob.log(guess["id"]) == "root-value ********\n", "stars would confirm the guess"
    listed = ada.client._backend.secrets()["secrets"]
    assert [(each["name"], each["shared"]) for each in listed] == [("HF", False), ("TEAM", True)]
    database = b"".join(path.read_bytes() for path in server.stack.home.glob("gpusched.db*"))
    assert b"ada-value" not in database
    key = server.stack.home / "encryption.key"
    assert key.read_bytes() not in database
    key.write_text("another key")
    assert "GPUSCHED_ENCRYPTION_KEY" in ada.ended(ada.add(secrets="HF"))["reason"]


def test_a_pool_is_closed_until_an_admin_opens_it(make_server):
    server = make_server({"VAST_API_KEY": "a-market-key"}, local_gpus="0", providers="local")
    ada = server.user("ada")
    server.stack.start()
    with pytest.raises(Forbidden, match="the pool local is closed to ada"):
        ada.add(providers="local")
    added = ada.client.add(command="echo up; sleep 600")
    assert "no pool is open to you" in added["warnings"][0]
    ada.until(job_id := added["id"], lambda job: "local is closed to ada" in job["reason"])

    server.change("ada", pools="local")

    until(lambda: ada.log(job_id), what=ada.logs)
    variables = ada.cli("ssh", job_id, "--", "env").stdout
    assert job_id in variables and "a-market-key" not in variables
    shell = ada.spawn("gpusched", "ssh", job_id, "--", "echo in; cat", stdin=subprocess.PIPE)
    until(lambda: "in\n" in shell.log.read_text(), what=ada.logs)
    server.change("ada", pools=[])
    assert "closed to ada" in ada.cli("ssh", job_id, "--", "true", code=2).stderr
    server.backend.revoke_token("ada", ada.token_id)
    assert shell.wait(60) == 1 and "revoked" in shell.log.read_text()


def test_the_server_uses_its_bucket_keys_only_below_a_members_urls(make_server, s3):
    server = make_server(s3.env, storage_url=f"{s3.url}/store")
    ada, bob = server.user("ada", urls=f"{s3.url}/ada"), server.user("bob", urls=s3.url)
    own, other = s3.put("ada/data", b"own"), s3.put("adam/data", b"other")

    ada.add(inputs=own, outputs=[{"src": "out", "dst": f"{s3.url}/ada/out"}])
    refused = [
        other,
        s3.url,
        f"{s3.url}/ada/../adam/data",
        f"{s3.url}/ada%2F/x",
        f"{s3.url}/store/jobs",
    ]
    for url in refused:
        for ask in (ada.client.add, ada.client.offers):
            with pytest.raises(Forbidden, match=r"^inputs: the server would reach"):
                ask(command="true", inputs=url)
    with pytest.raises(Forbidden, match=r"^outputs: "):
        ada.add(outputs=[{"src": "out", "dst": other}])
    for url in (s3.url, f"{s3.url}/store/", f"{s3.url}/store/inputs/a"):  # whatever was granted
        with pytest.raises(Forbidden):
            bob.add(inputs=url)
    with pytest.raises(Forbidden, match=r"^volume: "):
        ada.add(volume="shared", max_price=1)
    ada.client.cancel(job_id := ada.client.status()["jobs"][0]["id"])
    update = {"update": True, "fields": {job_id: {"inputs": [other]}}}
    assert ada.call("POST", f"/jobs/{job_id}/retry", json=update).status_code == 403


def test_a_runs_subfolder_takes_no_output_out_of_a_members_urls(make_server, s3):
    server = make_server(s3.env, local_gpus="0 1")
    ada = server.user("ada", pools="local", urls=f"{s3.url}/ada")
    server.stack.start()

    def ended(dst):
        job = {"command": ":", "outputs": [{"src": "f", "dst": f"{s3.url}/{dst}"}]}
        runs = [{"name": "a", "command": "echo x >f", "subfolder": "bob", "params": {}}]
        added = ada.call("POST", "/jobs", json={"job": job, "runs": runs}).json()
        return ada.ended(added["jobs"][0]["id"])

    assert f"{s3.url}/bob/ada is not below a URL" in ended("ada")["reason"]
    assert ended("ada/f")["status"] == "completed"


def test_outputs_that_stay_on_the_server_are_not_missed_in_silence(make_server, tmp_path):
    server = make_server(local_gpus="0 1")
    boss, stack = server.user("boss", admin=True), server.stack
    stack.start()
    good, bad = (stack.add(f"echo x >out; exit {code}", outputs="out") for code in (0, 1))
    stack.ended(good), stack.ended(bad)

    with pytest.raises(InputError, match=f"the outputs of {good} are only on"):
        boss.add(inputs=[{"job": good, "src": "out"}])
    with pytest.raises(GpuschedError, match="left its outputs in its own folder"):
        boss.client.fetch(bad, tmp_path / "got")


def test_a_member_hears_only_of_their_own_price_alerts(make_server, markets):
    markets.market("runpod").add("0.30", gpu="RTX 4090")
    server = make_server(markets.env("runpod"))
    ada, bob = server.user("ada"), server.user("bob")
    ada.client.add_alert("RTX 4090", 1)
    server.stack.start()

    def alerts(user):
        return [e for e in user.client.events(history=True, timeout=0) if e["kind"] == "alert"]

    until(lambda: alerts(ada), what=server.stack.logs)
    assert alerts(bob) == []


def test_a_member_gets_public_models_but_not_the_servers_token_or_network(make_server, tmp_path):
    with web_server(tmp_path) as web:
        web.commit({"a.txt": b"a"})
        web.files["a"] = b"a"
        ada = make_server(web.trust | {"HF_ENDPOINT": web.url, "HF_TOKEN": TOKEN}).user("ada")

        ada.add(inputs="hf://datasets/lab/set")
        web.is_private = True
        for url in ("hf://datasets/lab/set", f"{web.url}/files/a"):
            with pytest.raises(Forbidden):
                ada.add(inputs=url)

    assert web.downloads == []


def test_where_a_job_came_from_makes_nobody_else_read_their_own_files(make_server):
    server = make_server()
    ada, boss = server.user("ada"), server.user("boss", admin=True)
    (boss.work / "job.toml").write_text('command = "cat *"\ninputs = ["."]')
    source = {
        "host": socket.gethostname(),
        "folder": str(boss.work),
        "file": f"{boss.work}/job.toml",
    }
    job_id = ada.call("POST", "/jobs", json={"job": {"command": ":"}, "source": source}).json()[
        "id"
    ]
    ada.client.cancel(job_id)

    for admin in (boss, server.stack):
        with pytest.raises(Forbidden, match="only ada"):
            admin.client.retry(job_id, update=True)
    assert ada.call("POST", f"/jobs/{job_id}/retry", json={"update": True}).ok

    assert ada.client.show(job_id)["spec"]["command"] == ":"
