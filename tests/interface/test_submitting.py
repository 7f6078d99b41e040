"""What a submission stores and warns of, and how it fails."""

import json
import os
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydantic import SecretStr

from gpusched import Client, InputError, launch
from gpusched.artifacts import trees
from gpusched.periodic import notifications
from gpusched.services import submit
from gpusched.services.caller import fingerprints
from gpusched.settings import load_settings, worker_environment
from gpusched.store import events, jobs
from tests.support.needs import need

POOLS = '[pools.lab]\ntype = "ssh"\nhosts = "127.0.0.1"\n[pools.hpc]\ntype = "slurm"\n'
RENTED = {"max_price": 1, "providers": "vast"}


def test_a_list_of_commands_is_one_job_with_a_readable_name_however_it_is_given(
    here, both_ways, command
):
    stack = here(local_gpus="0")
    items = ["cd / # it's there", "echo $PWD {n}", "exit 3", "echo never"]
    flags = [word for item in items for word in ("--command", item)]
    ids = [stack.add(items), json.loads(command("add", *flags, "--json")[1])["id"]]
    ids.append(launch.delay(command=items).id)
    swept = stack.client.add(command=items, setup=["true", "echo set up"], sweep="n=[1,2],[3,4]")

    assert {stack.client.show(each)["name"] for each in ids} == {" && ".join(items)}
    assert stack.client.show(swept["id"])["name"] == " && ".join(items)
    stack.start()
    assert [stack.ended(job["id"])["exit_code"] for job in swept["jobs"]] == [3, 3]
    assert [stack.log(job["id"]) for job in swept["jobs"]] == [
        "set up\n/ [1,2]\n",
        "set up\n/ [3,4]\n",
    ]


def test_fields_that_would_be_ignored_are_warned_of(here, monkeypatch):
    stack = here()
    monkeypatch.setenv("GPUSCHED_SECRET_LOGIN", "user:password")
    (stack.home / "config.toml").write_text(POOLS)
    (stack.work / "a").write_text("a")
    warned = [
        ({"image": "mine:1"}, "image: is ignored, since"),
        ({"image": "mine:1", "max_price": 1}, "image: is ignored if"),
        ({"image_login": "LOGIN", "max_price": 1, "providers": "lab"}, "image_login: is ignored"),
        ({"image_login": "LOGIN", "image": "host", **RENTED}, "image_login: is ignored"),
        ({"ports": 80}, "ports: is ignored"),
        ({"kind": "spot"}, "kind: is ignored"),
        ({"cluster": {"queue": "q"}}, "cluster.queue: is ignored"),
        ({"cluster": {"options": "--qos=a"}, **RENTED}, "cluster.options: is ignored"),
        ({"checkpoint_every": "1m"}, "checkpoint_every: is ignored"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 1}}, "env: CUDA_VISIBLE_DEVICES is ignored"),
        ({"inputs": {"src": "a", "dst": "b"}, "providers": "local"}, "inputs: b is not put"),
        ({"setup": "get {n}", "sweep": "n=1,2"}, "setup: {n} stays"),
        ({"outputs": "out-{n}", "sweep": "n=1,2"}, "outputs: {n} stays"),
        ({"setup": "false\ntrue"}, "setup: has several lines"),
        ({"command": ["python", "a.py"]}, "command: each item"),
    ]
    fine = [
        {"image": "mine:1", "image_login": "LOGIN", "ports": 80, **RENTED},
        {"image": "host", "cluster": {"partition": "p", "options": "--qos=a"}},
        {"checkpoint": "out", "checkpoint_marker": "checkpoint-*/trainer_state.json"},
        {"setup": ["false", "true"], "inputs": "a", "providers": "local"},
    ]

    def warnings(fields):
        return Client().add(**{"command": "go {n}", **fields})["warnings"]

    for fields, words in warned:
        assert [each[: len(words)] for each in warnings(fields)] == [words]
    assert [warnings(fields) for fields in fine] == [[]] * len(fine)


def test_warnings_reach_every_caller(here, caplog):
    stack = here({"VAST_API_KEY": "0a1b2c3d4e"}, local_gpus="0", providers="local")
    (stack.work / "notes").write_text("0a1b2c3d4e")
    flags = ("--command", "true", "--image", "mine:1", "--inputs", ".", "--json")

    launch.delay(command="true", image="mine:1", inputs=".")
    added, ran = stack.cli("add", *flags), stack.cli("run", *flags)

    for said in (caplog.text, added.stderr, ran.stderr, added.stdout):
        assert "image: is ignored" in said and "'notes' holds the value of VAST_API_KEY" in said


@pytest.mark.parametrize("moment", ["before the insert", "deleted after the insert"])
def test_inputs_outlast_the_removal_of_a_job_that_shared_them(
    here, production, moment, monkeypatch
):
    stack = here(production=production)
    (stack.work / "a").write_text("a")
    client, runtime = stack.client, stack.client._runtime
    earlier, put_off, queue = [stack.add(inputs="a")], [], submit._queue

    def remove_then_queue(*arguments):
        with monkeypatch.context() as patch:
            if moment == "deleted after the insert":
                patch.setattr(runtime.artifacts, "remove", put_off.append)
            while earlier:
                client.remove(earlier.pop())
        return queue(*arguments)

    monkeypatch.setattr(submit, "_queue", remove_then_queue)
    added = [stack.add(inputs="a"), stack.add(inputs="a")]
    for pointer in put_off:
        runtime.artifacts.remove(pointer)

    with runtime.db.read() as session:
        (pointer,) = {jobs.get(session, each).inputs for each in added}
    assert [path.read_text() for path in runtime.artifacts.download(pointer, stack.folder)] == ["a"]
    stored = runtime.artifacts.bucket.keys("inputs")
    (entry,) = runtime.artifacts.read_manifest(pointer)
    assert entry.blob.startswith(f"{pointer}/")
    assert stored == [entry.blob, trees.manifest_key(pointer)]


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_a_home_that_cannot_be_written_gives_one_line(make_stack, trouble, is_new):
    stack = make_stack()
    if not is_new:
        stack.cli("status")
    if trouble == "full":
        prefix = [need("prlimit", "util-linux"), "--fsize=0"]
    else:
        subprocess.run(["chmod", "-R", "a-w", stack.home], check=True)
        as_user = [need("setpriv", "util-linux"), "--bounding-set=-dac_override"]
        prefix = as_user if os.getuid() == 0 else []

    argv = [*prefix, "gpusched", "add", "--command", "true"]
    done = subprocess.run(argv, env=stack.env, cwd=stack.work, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", stack.home], check=True)

    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert f"cannot write in {stack.home}" in done.stderr


@pytest.mark.parametrize("text", ["a." * 20_000 + "a = 1", "a = " + "[" * 5000, "#" * 2_000_000])
def test_a_huge_config_file_is_refused(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=r"config\.toml: .*(too deeply|over 1 MB)"):
        Client(home=tmp_path)


def test_control_characters_reach_neither_csv_nor_notifications(here, command):
    heard = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    stack = here(local_gpus="0")
    job_id = stack.add(name="\x1b[31m=red\x1b]0;title\x07\r\nname\x9b")
    with stack.client.workers():
        stack.ended(job_id)
    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        runtime = Client(notify_urls=f"json://127.0.0.1:{server.server_port}")._runtime
        with runtime.db.write() as session:
            events.discard_unsent(session)
            events.record(session, runtime.now(), "failed", "it said\x1b[2J\nthis", job_id)
        threading.Thread(target=server.handle_request, daemon=True).start()
        notifications.notify(runtime)

    assert [each["message"] for each in heard] == [f"=red name ({job_id}) failed: it said this"]
    assert f"{job_id},'=red name,1," in command("costs", "--csv")[1]


def test_a_clients_settings_reach_a_worker_intact(here):
    stack = here({"RUNPOD_API_KEY": "to-be-switched-off"}, providers="vast")
    given = {
        "local_gpus": [0, "1,2", ""],
        "vast_api_key": SecretStr("a-key"),
        "runpod_api_key": None,
        "providers": [],
        "storage_url": stack.folder / "store",
        "retention": timedelta(days=2),
        "daily_budget_usd": "$1.50",
        "max_log_gb": float("inf"),
        "log_json": True,
        "pools": {
            "lab": {"type": "ssh", "hosts": ["127.0.0.1"], "slots": [0], "usd_per_hour": 0.1}
        },
    }
    settings = load_settings(**given)
    code = (
        "import json; from gpusched import settings; from gpusched.services import caller;"
        "print(json.dumps(caller.fingerprints(settings.load_settings())))"
    )
    environment = worker_environment(settings, given)

    theirs = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=stack.home)

    assert json.loads(theirs) == fingerprints(settings)


def test_embedded_workers_use_slots_and_a_key_given_in_python(here, markets):
    env = markets.env("vast")
    key = env.pop("VAST_API_KEY")
    stack = here(env)
    os.environ.update(stack.env)
    markets.market("vast").add("0.30")
    client = Client(local_gpus=[0, 1], vast_api_key=SecretStr(key))
    added = [client.add(command="true", **place)["id"] for place in ({}, RENTED)]

    with client.workers():
        ended = client.wait(*added, timeout=60)

    assert [(job["status"], job["orders"][0]["provider"]) for job in ended] == [
        ("completed", "local"),
        ("completed", "vast"),
    ]
