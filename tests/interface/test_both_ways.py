"""A user's day, which must go alike on an installation of their own and through a server."""

import json
import os
import subprocess
import urllib.request

import pytest

from gpusched import InputError
from tests.support.servers import free_port, is_listening
from tests.support.waiting import until

PIPELINE = """
max_price = 1
inputs = ["code"]

[stages.tune]
command = "sh code/train.sh {lr}"
sweep = {lr = [3, 1, 2]}
goal = "min loss"
outputs = ["model"]

[stages.report]
command = "cat best/model > report"
inputs = [{job = "tune", src = "model", dst = "best/model", best = true}]
outputs = ["report"]
"""


@pytest.fixture
def user(here, both_ways, markets):
    markets.market("vast").add("0.30"), markets.market("vast").add("0.31")
    return here(markets.env("vast"))


def test_run_sends_its_files_follows_the_log_and_brings_the_outputs_home(user, both_ways):
    user.start()
    (user.work / "data/empty").mkdir(parents=True)
    (user.work / "data/café 1.txt").write_text("input\n")
    (user.work / "data/large").write_bytes(large := os.urandom(3 << 20))
    (user.work / "data/link").symlink_to("café 1.txt")
    (user.work / "go").write_text("#!/bin/sh\ncat data/link; cp -a data out; cp go out; exit 7")
    (user.work / "go").chmod(0o755)

    done = user.cli("run", "--max-price=1", "--inputs=.", "--outputs=out", "--", "./go", code=7)

    out = user.work / "out"
    assert done.stdout.startswith("input\n") and "total $" in done.stdout
    assert (out / "large").read_bytes() == large and (out / "empty").is_dir()
    assert os.readlink(out / "link") == "café 1.txt" and os.access(out / "go", os.X_OK)
    (row,) = user.json("costs", "--by", "user")["rows"]
    assert row["id"] == {"local": "default", "http": "ada"}[both_ways] and row["cost_usd"] > 0
    assert (os.listdir(user.home) == []) == (both_ways == "http")


def test_a_pipeline_with_a_sweep_and_its_results(user):
    user.start()
    (user.work / "code").mkdir()
    (user.work / "code/train.sh").write_text('echo "step 1 loss=$1"; echo $1 > model')
    (user.work / "job.toml").write_text(PIPELINE)

    group = user.json("add", "job.toml")["id"]
    (ended,) = user.client.wait(group, timeout=120)

    assert ended["counts"]["completed"] == 4, ended
    best = user.json("results", group[:6])["jobs"][0]
    assert (best["params"], best["metrics"]) == ({"lr": 1}, {"loss": 1})
    assert user.client.curves(best["name"], "loss")["curves"][0]["points"] == [(1, 1)]
    assert "best run: " in user.cli("results", group).stdout
    user.client.fetch(group, "home")
    assert (user.work / "home/report/report").read_text() == "1\n"
    assert (user.work / "home/tune/best/model").read_text() == "1\n"
    with pytest.raises(InputError, match="is a group"):
        user.client.logs(group)
    kinds = [event["kind"] for event in user.client.events(history=True, timeout=0)]
    assert kinds.count("queued") == kinds.count("completed") == 4


def test_retry_notices_changed_files_and_update_sends_them(user):
    user.start()
    script, job = user.work / "train.sh", user.work / "job.toml"
    script.write_text("exit 3")
    job.write_text('name = "a/b ."\ncommand = "sh train.sh"\ninputs = ["train.sh"]\nmax_price = 1')
    user.cli("add", job, "--keep-warm=5m")
    assert user.ended("a/b .")["exit_code"] == 3
    script.write_text("echo $1 $WORD")
    job.write_text(
        job.read_text().replace('sh train.sh"', 'sh train.sh new"\nenv = {WORD = "env"}')
    )

    (note,) = user.client.retry("a/b .", max_cost=5)["notes"]
    assert "your files differ (train.sh)" in note
    assert user.ended("a/b .")["exit_code"] == 3
    user.cli("retry", "a/b .", "--update")

    assert "".join(user.client.logs("a/b .", follow=True)) == "new env\n"
    assert user.client.show("a/b .")["spec"]["max_cost"] == "5"


def test_a_running_job_can_be_entered_reached_fetched_and_cancelled(user, markets):
    user.start()
    port, local_port = free_port(), free_port()
    serve = f"echo page | tee index.html > saved/a; python -m http.server -b 127.0.0.1 {port}"
    fields = {"outputs": ["index.html"], "checkpoint": "saved", "checkpoint_every": 0.5}
    job_id = user.add(serve, env={"LR": "1e-3"}, name="served", max_price=1, **fields)
    user.event(job_id, "checkpoint")
    until(lambda: is_listening(port))

    done = user.cli(
        "ssh", "served", "--", "cat index.html -; echo $LR >&2; exit 7", code=7, input="in"
    )
    assert (done.stdout, done.stderr) == ("page\nin", "1e-3\n")
    argv = user.client.ssh_command(job_id, "printf", "%s", "a  $b")
    assert subprocess.check_output(argv, stdin=subprocess.DEVNULL) == b"a  $b"
    user.fork("gpusched", "forward", "served", str(port), f"--local-port={local_port}")
    until(lambda: is_listening(local_port), what=user.logs)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://127.0.0.1:{local_port}/", timeout=30).read() == b"page\n"
    assert "still running" in user.client.fetch(job_id, "so-far")["notes"][0]
    assert (user.work / "so-far/index.html").read_text() == "page\n"
    assert [each["jobs"] for each in user.client.machines()["machines"]] == [[job_id]]

    user.cli("cancel", "served")
    assert user.client.wait(job_id, timeout=60)[0]["status"] == "cancelled"
    assert not markets.ledger.live()
    user.cli("fetch", job_id, "last", "--checkpoint")
    assert (user.work / "last/a").read_text() == "page\n"
    assert "has no machine" in user.cli("ssh", job_id, "--", "true", code=2).stderr


def test_each_node_has_its_own_log_and_shell(here, both_ways, markets):
    markets.market("gcp").add("0.80", stock=2)
    user = here(markets.env("gcp"))
    user.start()
    command = "echo I am $NODE_RANK; until [ -e done ]; do sleep 0.1; done"
    job_id = user.add(command, nodes=2, max_price=1, providers="gcp")
    following = user.client.logs(job_id, follow=True, node=1)
    assert next(following) == "I am 1\n"

    for node in "01":
        said = user.cli("ssh", job_id, "--node", node, "--", "echo $NODE_RANK; touch done").stdout
        assert said == f"{node}\n"

    assert list(following) == []
    assert user.cli("logs", job_id).stdout == "I am 0\n"
    assert "has the nodes 0 to 1" in user.cli("logs", job_id, "--node=2", code=2).stderr


def test_a_shell_has_a_terminal(user):
    user.start()
    user.event(job_id := user.add("sleep 600", max_price=1), "started")
    ours, theirs = os.openpty()
    shell = user.spawn("gpusched", "ssh", job_id, stdin=theirs, env={"TERM": "vt100"})

    os.write(ours, b"test -t 0 && echo $TERM-$GPUSCHED_JOB_ID; exit 5\n")

    assert shell.wait(60) == 5, user.logs()
    assert f"vt100-{job_id}" in shell.log.read_text()
    os.close(ours), os.close(theirs)


def test_offers_prices_alerts_and_secrets_need_no_worker(user, command):
    with open("data", "wb") as sparse:
        sparse.truncate(10**10)
    plain, sending = (user.client.offers(max_price=0.305, inputs=each) for each in ([], ["data"]))
    assert [len(each["admitted"]) for each in (plain, sending)] == [1, 1]
    assert (
        sending["admitted"][0]["estimate"]["score_usd"]
        > plain["admitted"][0]["estimate"]["score_usd"]
    )
    found = user.client.prices("4090", history="1d")
    assert found["prices"][0]["on_demand_usd_per_hour"] == 0.3
    assert found["history"][0]["points"][0][1] == 0.3
    alert = json.loads(command("alert", "add", "4090", "$0.25/h", "--json")[1])
    assert user.client.alerts()["alerts"] == [alert] and alert["max_price"] == 0.25
    assert user.client.remove_alert(alert["id"][:4]) == {"removed": [alert["id"]]}

    refused = command("run", "--secrets=HF", "--max-price=1", "--", "true")
    assert refused[0] == 2 and "HF" in refused[2]
    user.cli("secrets", "set", "HF", input="\ufeffhf_value\r\n")
    assert user.client.add(command="true", secrets="HF", max_price=1, name="a")["warnings"] == []
    assert user.client._backend.recent_names()[0] == "a"
    assert [each["name"] for each in user.json("secrets", "list")["secrets"]] == ["HF"]
    assert user.json("secrets", "remove", "HF") == {"secrets": []}
