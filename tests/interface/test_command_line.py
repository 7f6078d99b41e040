import json
import os
import re
import signal
from functools import partial

import pytest

from gpusched import Client, InputError
from gpusched.periodic.retention import prune_environments
from gpusched.settings import load_settings
from gpusched.spec.source import read_spec
from tests.support.sshd import ssh_servers
from tests.support.waiting import until

JOB = ("add", "--command", "true")
BATCH = ("queue", "true", "--gpu", "4090")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*JOB, "--max-prise", "1"), "--max-price"),
        ((*JOB, "--max-price", "-1"), "max_price: cannot be negative"),
        ((*JOB, "--max-price", "NaN"), "max_price"),
        ((*JOB, "--max-price", "cheap"), "max_price"),
        ((*JOB, "--inputs", "absent.py"), "absent.py"),
        ((*JOB, "--providers", "vsat"), "did you mean vast?"),
        ((*JOB, "--providers", "vast"), "max_price"),
        ((*JOB, "--gpu", "RTX 4099"), "gpu: 'RTX 4099'"),
        ((*JOB, "--deadline", "2h"), "compute_s"),
        ((*JOB, "--after", "abc"), "after: no job"),
        ((*JOB, "--max-running", "2"), "sweep"),
        (("add", "bad-pattern.toml"), "not a .gitignore pattern"),
        (("add",), "command: is required"),
        (("add", "absent.toml"), "absent.toml"),
        (("run", "--command", "true", "--max-price", "x", "--sandbox"), "max_price"),
        (("show", "%"), "no job or group"),
        (("show", "\udcff"), "no job or group"),
        (("status", "--limit", "9" * 20), "--limit"),
        (("wait", "abc", "--timeout", "soon"), "timeout: expected a duration"),
        (("prices", "--gpu", "RTX 4099"), "gpu: 'RTX 4099'"),
        (BATCH, "gpu: cannot be used with a batch"),
        (("backtest", "trace.csv", "--availability"), "availability:"),
        (("add", "twice.toml"), "'max_cost' is given twice"),
        (("status", "--only", "done"), "choose from"),
        (("costs", "--since", "lately"), "since:"),
        (("alert", "add", "4090"), "max_price"),
        (("alert", "remove", "x"), "matches 0 alerts"),
        (("backtest",), "no prices are stored"),
        (("stats",), "status"),
    ],
)
def test_a_mistake_is_one_line_and_queues_nothing(here, both_ways, command, arguments, words):
    stack = here()
    (stack.work / "bad-pattern.toml").write_text('command="x"\noutputs=[{src="o", exclude=["!"]}]')
    (stack.work / "twice.toml").write_text('command="x"\nmax_cost=1\nmax-cost=100')

    code, out, errors = command(*arguments)

    assert (code, out, errors.count("\n")) == (2, "", 1), errors
    is_local_only = both_ways == "http" and arguments in (BATCH, ("backtest",))
    assert ("works only on the computer" if is_local_only else words) in errors
    assert stack.client.status()["jobs"] == []


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("GPUSCHED_RETENTION", "long", "GPUSCHED_RETENTION"),
        ("GPUSCHED_DAILY_BUDGET_USD", "5/h", "GPUSCHED_DAILY_BUDGET_USD"),
        ("GPUSCHED_PROVIDERS", "vast,azure", "'azure'"),
        ("GPUSCHED_VAST_URL", "http://127.0.0.1:9/api/v0", "without a path"),
        ("GPUSCHED_DATABASE_URL", "mysql://127.0.0.1/x", "postgresql://"),
        ("GPUSCHED_LOCAL_GPUS", "0 one", "GPUSCHED_LOCAL_GPUS"),
        ("VAST_API_KEY", "two words", "VAST_API_KEY"),
        ("GPUSCHED_BROKER_URL", "redis://127.0.0.1:9", "GPUSCHED_DATABASE_URL is not"),
    ],
)
def test_a_bad_setting_is_named(here, command, name, value, words):
    here({name: value})

    code, _, errors = command(*JOB)

    assert (code, errors.count("\n")) == (2, 1), errors
    assert words in errors
    assert "two words" not in errors


@pytest.mark.parametrize("url", ["amqp://127.0.0.1:9", "redis://:s3/cret@127.0.0.1:9", "redis://["])
def test_a_broker_url_that_cannot_work_queues_nothing(here, command, monkeypatch, url):
    stack = here()
    client = stack.client
    monkeypatch.setenv("GPUSCHED_DATABASE_URL", f"sqlite:///{stack.home}/gpusched.db")
    monkeypatch.setenv("GPUSCHED_BROKER_URL", url)

    code, _, errors = command(*JOB)

    assert (code, client.status()["jobs"]) == (2, [])
    assert "GPUSCHED_BROKER_URL" in errors and "s3" not in errors


def test_settings_come_from_the_environment_then_dotenv_then_config(here, monkeypatch):
    stack = here(scan_interval=None, poll_interval=7)
    monkeypatch.delenv("GPUSCHED_ENV_FILE")
    dotenv = (
        '\ufeffexport VAST_API_KEY="k3y" \r\nGPUSCHED_SCAN_INTERVAL=2m\r\nGPUSCHED_POLL_INTERVAL=1'
    )
    (stack.work / ".env").write_text(dotenv)
    (stack.home / "config.toml").write_text(
        'scan_interval = 5\ndaily_budget_usd = "$20"\nlocal_gpus = [0, 1]'
    )

    settings = load_settings()

    assert settings.vast_api_key.get_secret_value() == "k3y"
    assert settings.local_gpus == ("0", "1")
    assert (settings.poll_interval, settings.scan_interval, settings.daily_budget_usd) == (
        7,
        120,
        20,
    )


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("DAILY_BUDGET_USD", "did you mean GPUSCHED_DAILY_BUDGET_USD?"),
        ("GPUSCHED_DAILY_BUDGET", "did you mean GPUSCHED_DAILY_BUDGET_USD?"),
        ("GPUSCHED_VAST_API_KEY", "did you mean VAST_API_KEY?"),
        ("GPUSCHED_ENV_FILE", "does not exist"),
    ],
)
def test_a_setting_that_would_go_unread_is_warned_of(here, monkeypatch, caplog, name, warning):
    here()
    others = "WEB_PORT WEB_ADDRESS JOB_ID ATTEMPT CHECKPOINT_DIR SECRET_HOME SERVICE_HOST"
    for other in others.split():
        monkeypatch.setenv(f"GPUSCHED_{other}", "1")
    monkeypatch.setenv(name, "20")

    Client()

    (message,) = caplog.messages
    assert name in message and warning in message


def test_status_loads_neither_numpy_nor_celery(make_stack):
    stack = make_stack()
    stack.add()

    loaded = stack.cli("status", env=stack.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()

    assert {"sqlalchemy", "numpy", "celery", "kombu"} & set(loaded) == {"sqlalchemy"}


def test_a_file_flags_and_python_make_the_same_job(here, both_ways, command):
    stack = here()
    (stack.work / "job.toml").write_text(
        'command = "a b"\ngpu = ["4090", "L4"]\nmax_price = 0.35\nmax_runtime = "90m"\n'
        'env = {A = "1,2", B = "x=y"}\n[placement]\nmin_cuda = 12.1\nrequire_verified = true'
    )
    flags = "--gpu 4090 --gpu L4 --max-price $0.35/h --max-runtime 1h30m --env A=1,2 --env B=x=y"
    flags += " --min-cuda 12.1 --require-verified --json"
    ids = [
        json.loads(command("add", "job.toml", "--json")[1])["jobs"][0]["id"],
        json.loads(command("add", "--command", "a b", *flags.split())[1])["id"],
        Client().add("job.toml", env={"B": "x=y"}, placement={"min_cuda": 12.1})["id"],
    ]

    first, *others = (stack.client.show(each)["spec"] for each in ids)

    assert others == [first, first]
    assert first["env"] == ["A", "B"]
    assert "max_cost none, max_runtime 24 h" in command(*JOB, "--max-price", "1")[1]


def test_fields_are_laid_over_a_file_however_it_spells_them(tmp_path):
    (tmp_path / "job.toml").write_text(
        'command = "a {n} {m}"\nmax_cost = 5\nMax-Price = 1\nenv = ["A=1"]\n'
        "[placement]\nmin-cuda = 11\n[sweep]\nn = [1]"
    )
    fields = {"max_cost": None, "max_price": 2, "env": "B=2", "sweep": "m=3, 4"}

    spec = read_spec(tmp_path / "job.toml", fields | {"placement": {"min_cuda": 12}})

    assert (spec.max_cost, spec.max_price, spec.placement.min_cuda) == (5, 2, 12)
    assert (spec.env, spec.sweep) == ({"A": "1", "B": "2"}, {"n": [1], "m": ["3", "4"]})


def test_a_swept_key_that_the_command_lacks_is_pointed_out(here, both_ways, command, caplog):
    here()

    assert command("add", "--command", "echo ${lr} {n}", "--sweep=lr=1,2", "--sweep=n=1")[0] == 0

    (warning,) = caplog.messages
    assert "{lr}" in warning


def test_a_removed_group_is_no_success(here, command):
    client = here().client
    group = client.add(command="false {n}", sweep={"n": [1, 2]})["id"]
    batch = client.queue(["false"], available_gpus=[0])["id"]

    with pytest.raises(InputError, match="no job or group"):
        client.wait(group, on_progress=lambda counts: counts["pending"] and client.remove(group))
    client.remove(batch)

    assert command("wait", group)[0] == command(*JOB, "--after", group)[0] == 2
    with pytest.raises(InputError, match="resume: no batch"):
        client.queue(["false"], available_gpus=[0], resume=True)


def test_resume_tells_batches_apart_by_their_fields(here):
    queue = partial(here().client.queue, ["true"], available_gpus=[0])
    first, _ = (queue(env={"LR": rate})["id"] for rate in "12")

    assert queue(env={"LR": "1"}, resume=True)["id"] == first


def test_the_life_of_a_job_with_no_worker(here, both_ways, command):
    here()
    job_id = json.loads(command(*JOB, "--name", "a\033[2Jb", "--json")[1])["id"]

    assert "no worker is up" in command("status")[1]
    assert "\033" not in command("show", job_id[:6])[1]
    assert command("wait", job_id, "--timeout", "0.1")[0] == 1
    assert command("fetch", job_id)[0] == 2
    assert command("cancel", job_id)[1] == f"cancelled {job_id}\n"
    assert command("wait", job_id)[0] == 1
    assert "group_max_cost: " in command("retry", job_id, "--group-max-cost", "1")[2]
    assert json.loads(command("retry", job_id, "--json")[1]) == {"retried": [job_id], "notes": []}
    assert json.loads(command("status", "--json")[1])["counts"]["pending"] == 1
    assert command("remove", job_id)[0] == 0
    assert command("show", job_id)[0] == 2


def test_offers_prices_and_doctor_need_no_worker_and_buy_nothing(here, command, markets):
    here(markets.env("vast", "runpod") | {"CLORE_API_KEY": "unreachable"})
    vast = markets.market("vast")
    cheap, dear = vast.add("0.30", spot="0.20"), vast.add("0.50")
    vast.add("0.10", gpu="Novel X1")

    offers = json.loads(command("offers", "--gpu", "4090", "--max-price", "0.35", "--json")[1])
    assert [(o["offer_id"], o["kind"]) for o in offers["admitted"]] == [(cheap.id, "on-demand")]
    assert any(o["offer_id"] == dear.id and "limit" in o["reason"] for o in offers["rejected"])
    assert any("clore" in note for note in offers["notes"])
    assert "SOURCE" in command("offers", "--gpu", "4090", "--max-price", "0.35")[1]
    with open("data", "wb") as sparse:
        sparse.truncate(10**10)
    sending = Client().offers(gpu="4090", max_price=0.35, inputs=["data"])["admitted"][0]
    assert sending["estimate"]["score_usd"] > offers["admitted"][0]["estimate"]["score_usd"]
    with pytest.raises(ValueError, match="'absent' does not exist"):
        Client().offers(max_price=0.35, inputs=["absent"])

    rows = {row["gpu"]: row for row in json.loads(command("prices", "--json")[1])["prices"]}
    assert rows["RTX 4090"]["spot_usd_per_hour"] == 0.20
    assert (rows["RTX 4090"]["on_demand_usd_per_hour"], rows["RTX 4090"]["on_demand_stock"]) == (
        0.3,
        2,
    )
    assert command(*JOB, "--gpu", "novel x1", "--max-price", "1")[0] == 0  # seen, so rentable

    markets.market("vast").fail("list", "429", seconds=1)
    code, out, _ = command("doctor", "--json")
    results = {check["name"]: check["result"] for check in json.loads(out)["checks"]}
    assert code == 1
    assert (results["vast"], results["clore"], results["gcp"]) == ("ok", "failed", "skipped")
    assert results["database"] == results["broker"] == results["ssh"] == "ok"
    assert {call.method for call in markets.ledger.calls() if call.operation != "search"} == {"GET"}


def test_ctrl_c_detaches_and_two_runs_share_the_embedded_workers(make_stack, markets):
    stack = make_stack(markets.env("vast"))
    for _ in range(2):
        markets.market("vast").add("0.30")
    gate = stack.folder / "gate"
    job = ("--max-price", "1", "--command", f"echo up; until [ -e {gate} ]; do sleep .1; done")
    runs = [stack.spawn("gpusched", "run", *job) for _ in range(2)]
    until(lambda: all("up\n" in run.log.read_text() for run in runs), what=stack.logs)

    runs[0].send_signal(signal.SIGINT)
    assert runs[0].wait() == 130
    assert "gpusched cancel" in runs[0].log.read_text()
    assert sum("embedded" in process.cmdline() for process in stack.running()) == 1

    gate.touch()
    assert runs[1].wait() == 0
    until(lambda: not stack.running())
    assert stack.client.status()["counts"]["completed"] == 2
    assert not markets.ledger.live()


def test_a_later_command_says_which_settings_the_embedded_workers_lack(make_stack):
    stack = make_stack({"GPUSCHED_SECRET_TOKEN": "0ld-t0ken"})
    job_id = stack.add()
    with stack.spawn("gpusched", "run", "--command", "true") as first:
        until(lambda: "waiting:" in first.log.read_text(), what=stack.logs)
        first.kill()
    changed = {"VAST_API_KEY": "n3w-k3y", "GPUSCHED_LOCAL_GPUS": "0"}

    added = stack.cli(*JOB, env=stack.env | changed)
    later = stack.spawn("gpusched", "run", "--command", "true", env=changed)

    mend = until(lambda: re.search(r"`kill (\d+)`", later.log.read_text()), what=stack.logs)
    for told in (added.stderr, later.log.read_text()):
        assert "other values of GPUSCHED_LOCAL_GPUS, VAST_API_KEY," in told
    os.kill(int(mend[1]), signal.SIGTERM)
    assert later.wait() == 0
    assert stack.ended(job_id)["status"] == "completed"
    assert later.log.read_text().count("other values") == 1
    assert "other values" not in first.log.read_text()
    stored = b"".join(path.read_bytes() for path in stack.home.rglob("*") if path.is_file())
    assert b"n3w-k3y" not in stored and b"0ld-t0ken" not in stored


def test_cancel_says_when_no_worker_can_end_the_machine(make_stack, markets):
    stack = make_stack(markets.env("vast"), production=True)
    markets.market("vast").add("0.30")
    worker, job_id = stack.start(), stack.add("sleep 999", max_price=1)
    until(markets.ledger.live, what=stack.logs)
    worker.kill()
    worker.wait()

    done = stack.cli("cancel", job_id)

    assert "not confirmed gone" in done.stderr and "no worker is up" in done.stderr


def test_a_rehearsal_whose_terminal_closes_leaves_nothing(make_stack):
    stack = make_stack()
    run = stack.spawn("gpusched", "run", "--sandbox", "--max-price=1", "--command=sleep 999")
    until(lambda: "waiting:" in run.log.read_text(), what=stack.logs)

    run.send_signal(signal.SIGHUP)

    assert run.wait() == 130
    until(lambda: not stack.running(), 10, stack.running)


def test_outputs_that_cannot_be_written_are_no_mistake_and_can_be_fetched_later(make_stack):
    stack = make_stack(local_gpus="0")
    (stack.work / "taken").touch()
    job = 'command = "touch a"\noutputs = [{src = "a", dst = "taken/a"}]'
    (stack.work / "job.toml").write_text(job)

    done = stack.cli("run", "job.toml", "--json", code=1)

    assert f"gpusched fetch {json.loads(done.stdout)['id']}" in done.stderr


def test_cancel_ends_a_rental_even_when_no_worker_is_up(make_stack, markets):
    stack = make_stack(markets.env("vast"))
    markets.market("vast").add("0.30")
    worker, job_id = stack.start(), stack.add("sleep 999", max_price=1)
    stack.event(job_id, "started")
    worker.kill()
    worker.wait()

    stack.cli("cancel", job_id)

    assert stack.ended(job_id)["status"] == "cancelled"
    assert not markets.ledger.live()


def test_doctor_logs_in_to_each_host_of_a_pool(here, command):
    stack = here()
    with ssh_servers() as servers:
        (stack.home / "config.toml").write_text(
            f'[pools.lab]\ntype = "ssh"\nhosts = ["target"]\nssh_config = "{servers.config_file}"\n'
            '[pools.down]\ntype = "ssh"\nhosts = ["127.0.0.1"]\nport = 9\n'
        )
        checks = {
            check["name"]: check for check in json.loads(command("doctor", "--json")[1])["checks"]
        }

    assert "every host answers" in checks["lab"]["detail"]
    assert checks["down"]["result"] == "failed"


def test_a_callers_environment_is_deleted_after_the_last_job_that_used_it(here, command):
    stack = here(retention=1e-6)
    job_id = json.loads(command(*JOB, "--json")[1])["id"]
    (stored,) = (stack.home / "environments").iterdir()

    prune_environments(stack.client._runtime)
    assert stored.exists()
    command("remove", job_id)
    prune_environments(stack.client._runtime)
    assert not stored.exists()
