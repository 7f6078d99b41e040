"""The keys of `--json` and `Client` results. Lines may be added to json_keys.txt, never removed.

python -m tests.interface.test_json_keys > tests/interface/json_keys.txt
"""

import tempfile
from pathlib import Path

from gpusched.sandbox import Sandbox
from tests.support.stack import Stack
from tests.support.waiting import until

FREE_FORM = ("spec", "machine")  # a job's own fields, and what the machine said of itself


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
    yield "add", (job := client.add(command="echo 1 | tee out", max_price=1, outputs=["out"]))
    yield "wait", client.wait(job["id"], timeout=60)
    yield "show", client.show(job["id"])
    yield "logs", stack.json("logs", job["id"])
    yield "wait command", stack.json("wait", job["id"])
    yield "fetch", client.fetch(job["id"], stack.work)
    yield "events", list(client.events(history=True, timeout=0))
    for by in ("job", "group", "provider", "day"):
        yield f"costs by {by}", client.costs(by)
    until(lambda: client.prices(history="1d")["history"])
    yield "prices", client.prices(history="1d")
    yield "reap", client.reap()

    group = client.add(command="echo {n}", sweep={"n": [1, 2]}, max_price=0.01)["id"]
    yield "show group", client.show(group)
    yield "status", client.status()
    yield "cancel", client.cancel(group)
    yield "retry", client.retry(group)
    yield "remove", client.remove(group)
    yield "queue", client.queue(["true"], available_gpus=[0], save_dir=stack.work / "log")


def all_keys(folder):
    with Sandbox(folder / "market", ["vast"]) as sandbox, Stack(folder, sandbox.env()) as stack:
        return {key for name, result in results(stack, sandbox) for key in keys(result, name)}


def test_every_listed_key_is_still_there(tmp_path):
    listed = set(Path(__file__).with_name("json_keys.txt").read_text().splitlines())

    assert sorted(listed - all_keys(tmp_path)) == [], "users rely on these"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print("\n".join(sorted(all_keys(Path(name)))))
