"""The keys of `--json` and `Client` results. Lines may be added to json_keys.txt, never removed."""

import json
import re
from pathlib import Path
from typing import get_type_hints

from pydantic import TypeAdapter

from gpusched import Client
from gpusched.results import Costs, GroupDetails, JobDetails, Log, LoggedIn, Trials, Waited
from gpusched.sandbox import Sandbox
from tests.interface.json_reference import COMMANDS, page, paths
from tests.support.stack import Stack
from tests.support.waiting import until

LISTED = set(Path(__file__).with_name("json_keys.txt").read_text().splitlines())
TYPES = {method: kind for _, method, kind in COMMANDS if method and method != "costs"}
TYPES |= {f"costs by {by}": Costs for by in ("job", "group", "provider", "user", "day")}
TYPES |= {
    name: kind for name, _, kind in COMMANDS if name and name.startswith(("users", "secrets"))
}
TYPES |= {"login": LoggedIn}
TYPES |= {"show": JobDetails, "show group": GroupDetails}
TYPES |= {"logs": Log, "wait command": Waited, "doctor --rent": Trials}
# Keys that the scenario below does not produce. Only the types are compared with the list.
NOT_PRODUCED = re.compile(
    r"^doctor --rent|^login|own_counts|^end_machine"
    r"|(machines\[]|plan|orphans\[]|outlook\[]|last_save|transfer)\."
    r"|gpu_use\.|\.(why|trial|distance_km|rtt_source)$|(estimate|placement)\.rtt_ms$"
)
FREE_FORM = ("spec", "machine", "metrics")  # their keys come from the job or its machine
AVAILABILITY = "trace,tick_s,start_s,end_s,instances\na,600,0,36000,1\n"
PRICES = "time,provider,gpu,kind,usd_per_hour\n" + "".join(
    f"2026-01-0{day}T00:00:00Z,vast,H100,on_demand,2\n" for day in (1, 5)
)


def keys(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key not in FREE_FORM:
                yield from keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from keys(inner, f"{path}[]")


def results(stack, sandbox):
    client, vast = stack.client, sandbox.market("vast")
    vast.add("0.30", spot="0.20"), vast.add("0.31", spot="0.21"), vast.add("9.00")
    yield "migrate", client.migrate()
    yield "add_alert", (alert := client.add_alert("RTX 4090", 0.25))
    yield "alerts", client.alerts()
    yield "remove_alert", client.remove_alert(alert["id"])
    yield "offers", client.offers(max_price=1, gpu="RTX 4090")
    yield "doctor", client.doctor()

    stack.start()
    yield (
        "add",
        (
            job := client.add(
                command="echo loss=1 | tee out", max_price=1, outputs=["out"], metrics="loss"
            )
        ),
    )
    yield "wait", client.wait(job["id"], timeout=60)
    yield "show", client.show(job["id"])
    yield "results", client.results(job["id"])
    yield "curves", client.curves(job["id"])
    yield "logs", stack.json("logs", job["id"])
    yield "wait command", stack.json("wait", job["id"])
    yield "fetch", client.fetch(job["id"], stack.work)
    yield "events", list(client.events(history=True, timeout=0))
    for by in ("job", "group", "provider", "user", "day"):
        yield f"costs by {by}", client.costs(by)
    until(lambda: client.prices(history="1d")["history"])
    yield "prices", client.prices(history="1d")
    yield "reap", client.reap()

    group = client.add(command="echo {n}", sweep={"n": [1, 2]}, max_price=0.01)["id"]
    yield "show group", client.show(group)
    yield "status", client.status()
    yield "cancel", client.cancel(group)
    yield "wait", client.wait(group)
    yield "wait command", stack.json("wait", group, code=1)
    yield "machines", client.machines()
    yield "retry", client.retry(group)
    yield "remove", client.remove(group)
    yield "queue", client.queue(["true"], available_gpus=[0], save_dir=stack.work / "log")

    yield "users add", stack.json("users", "add", "ada")
    yield "users set", stack.json("users", "set", "ada", "--admin")
    yield "users list", stack.json("users", "list")
    yield "users tokens", stack.json("users", "tokens", "ada")
    yield "users remove", stack.json("users", "remove", "ada")
    stack.cli("secrets", "set", "A", input="a")
    yield "secrets list", stack.json("secrets", "list")

    for trace in (AVAILABILITY, PRICES):
        (file := stack.work / "trace.csv").write_text(trace)
        yield "backtest", client.backtest(file, work_h=1, deadline_h=2)


def test_real_results_match_their_types_and_have_every_listed_key(tmp_path):
    found = set()
    with Sandbox(tmp_path / "market", ["vast"]) as sandbox, Stack(tmp_path, sandbox.env()) as stack:
        for name, result in results(stack, sandbox):
            TypeAdapter(TYPES[name]).validate_json(json.dumps(result), strict=True, extra="forbid")
            found |= set(keys(result, name))

    assert [key for key in sorted(LISTED - found) if not NOT_PRODUCED.search(key)] == []


def test_the_types_and_the_list_have_the_same_keys():
    typed = {path for name, kind in TYPES.items() for path in paths(kind, name)}
    mappings = [path.removesuffix("*") for path in typed if path.endswith("*")]
    own_name = re.compile(f"^({'|'.join(map(re.escape, mappings))})[^.]+")
    listed = {own_name.sub(r"\1*", key) for key in LISTED}

    assert sorted(listed - typed) == [], "users rely on these"
    assert sorted(key for key in typed - listed if key[-1] != "*") == [], "list these"


def test_the_reference_names_the_type_that_each_method_returns():
    for _, method, kind in COMMANDS:
        if method and method != "events":  # an iterator
            assert get_type_hints(getattr(Client, method))["return"] == kind, method


def test_the_reference_is_up_to_date():
    written = (Path(__file__).parents[2] / "docs/json.md").read_text()

    assert written == page(), "python -m tests.interface.json_reference > docs/json.md"
