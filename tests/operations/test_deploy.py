"""deploy/, as far as it can be checked with no container engine, cluster or init system."""

import json
import re
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from gpusched.messaging.broker import QUEUE, TRANSFER_QUEUE
from gpusched.web.app import make_app
from tests.operations import deployments
from tests.operations.deployments import output
from tests.operations.support import ROOT, get
from tests.support.needs import need
from tests.support.servers import free_port
from tests.support.waiting import until

LOGIN = ("ada", "secret")


@pytest.mark.parametrize("read", [deployments.compose, deployments.kubernetes, deployments.systemd])
def test_its_commands_run_a_job_as_plain_processes(read, markets, vast, make_stack, tmp_path):
    """Each has a home of its own and only the URLs, keys and logins that its file gives it."""
    stack = make_stack(markets.env("vast"), True, storage_url=tmp_path / "artifacts")
    given = ("GPUSCHED_DATABASE_URL", "GPUSCHED_BROKER_URL", "GPUSCHED_STORAGE_URL", "VAST_API_KEY")
    values = {name: stack.env.pop(name) for name in given} | {"POSTGRES_PASSWORD": "abc123"}
    values |= dict.fromkeys(("FLOWER_BASIC_AUTH", "GPUSCHED_WEB_BASIC_AUTH"), ":".join(LOGIN))
    processes = {each.arguments[0]: each for each in read(tmp_path, values)}
    assert processes.keys() == {"migrate", "worker", "beat", "flower", "web"}
    ports = {"flower": free_port(), "web": free_port()}

    for role, process in processes.items():
        process.env = process.env | {"GPUSCHED_HOME": str(tmp_path / role)}
        if "GPUSCHED_STORAGE_URL" in process.env:
            process.env["GPUSCHED_STORAGE_URL"] = values["GPUSCHED_STORAGE_URL"]
        if role in ports:
            kept = [each for each in process.arguments if not re.match("--(address|port)=", each)]
            process.arguments = [*kept, "--address=127.0.0.1", f"--port={ports[role]}"]

    def passes(role, probe):
        if isinstance(probe, str):
            return get(stack, ports[role], probe).ok
        env = stack.env | processes[role].env
        return subprocess.run(probe, env=env, capture_output=True).returncode == 0

    assert not any(passes("worker", probe) for probe in processes["worker"].probes)
    migrate = processes.pop("migrate")
    stack.cli(*migrate.arguments, env=stack.env | migrate.env)
    started = [stack.spawn("gpusched", *p.arguments, env=p.env) for p in processes.values()]

    for role, process in processes.items():
        for probe in process.probes:
            until(lambda role=role, probe=probe: passes(role, probe), what=stack.logs)
    for port in ports.values():
        assert (get(stack, port).status_code, get(stack, port, auth=LOGIN).ok) == (401, True)
    job_id = stack.add("echo $((6 * 7)) apples", max_price=0.35)
    assert stack.ended(job_id)["status"] == "completed"
    assert "42 apples" in get(stack, ports["web"], f"/jobs/{job_id}", auth=LOGIN).text
    assert [process.poll() for process in started] == [None] * 4


def test_the_manifests_fit_the_kubernetes_schemas(tmp_path):
    resources = deployments.manifests(tmp_path, {})

    for each in resources:
        if not each["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(each, "1.33", strict=True)
        if each["kind"] in ("Job", "Deployment"):
            pod = each["spec"]["template"]["spec"]
            (container,) = pod["containers"]
            assert pod["securityContext"]["runAsNonRoot"] and container["resources"]["limits"]
            assert container["image"].startswith("registry.example/")
    (scaling,) = (each["spec"] for each in resources if each["kind"] == "ScaledObject")
    assert scaling["minReplicaCount"] > 0
    assert [each["metadata"]["listName"] for each in scaling["triggers"]] == [QUEUE, TRANSFER_QUEUE]


def test_the_dockerfile_copies_all_that_the_package_is_built_from():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    copies = [line.split()[:-1] for line in re.findall(r"(?m)^COPY (?!--from)(.*)", dockerfile)]
    sources = {source for line in copies for source in line}
    let_in = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]

    needed = {*wheel["packages"], *wheel["force-include"], project["project"]["readme"]}
    links = [each for each in (ROOT / "gpusched").rglob("*") if each.is_symlink()]
    linked = {str(each.resolve().relative_to(ROOT.resolve())) for each in links}
    assert sources == set(let_in) == {*needed, *linked, "pyproject.toml", "constraints.txt"}
    assert re.search(r"(?m)^USER [1-9]", dockerfile.rpartition("FROM ")[2])


def test_the_alert_rules_name_real_metrics_and_fire(make_stack, tmp_path):
    rules, promtool = ROOT / "deploy/prometheus/alerts.yaml", need("promtool", "prometheus")
    runtime = make_stack(daily_budget_usd=10).client._runtime
    metrics = make_app(runtime, "127.0.0.1").test_client().get("/metrics").text
    output(promtool, "check", "metrics", input=metrics)
    offered = set(re.findall(r"# TYPE (\w+)", metrics))
    assert set(re.findall(r"gpusched_\w+", rules.read_text())) <= offered

    ten_minutes_well_then_ill = {
        "gpusched_stuck_teardowns": "0x10 1x10",
        "gpusched_orphans": "0x10 1x10",
        "gpusched_workers": "2x10 0x10",
        "gpusched_broker_up": "1x10 0x10",
        'up{job="gpusched"}': "1x10 0x10",
        'gpusched_step_lag_seconds{step="settle_cost"}': "1x10 90x10",
        'gpusched_scan_age_seconds{provider="vast"}': "30x10 900x10",
        'gpusched_provider_errors_total{provider="vast"}': "0x10 0+6x10",
        'gpusched_provider_paused{provider="vast"}': "0x10 1x10",
        'gpusched_spent_today_usd{provider="vast"}': "5x10 9.5x10",
        "gpusched_daily_budget_usd": "10x21",
    }
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    firing = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    test = {
        "interval": "1m",
        "input_series": [{"series": k, "values": v} for k, v in ten_minutes_well_then_ill.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": at, "exp_samples": [{"value": count}]}
            for at, count in (("10m", 0), ("20m", len(group["rules"])))
        ],
    }
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    output(promtool, "test", "rules", tmp_path / "test.json")
