"""Stages, and inputs that are other jobs' outputs."""

import pytest

from gpusched import InputError
from gpusched.periodic import retention
from tests.flow.test_reuse import BIG, completed

PIPELINE = """
max_price = 1
max_running = 1
placement = {{ probe_transfer_mb = 0 }}

[stages.report]
command = "cd runs && grep -r . * > ../summary"
inputs = [{{ job = "sweep", src = "out/score", dst = "runs" }}]
outputs = ["summary"]

[stages.prepare]
command = "echo ran >> {folder}/prepared; mkdir data; head -c 3000000 /dev/urandom > data/big"
outputs = ["data"]

[stages.sweep]
command = "test -e {folder}/ok.{{n}} && mkdir out && echo {{n}} $(wc -c < data/big) > out/score"
inputs = [{{ job = "prepare", src = "data" }}]
outputs = ["out"]
sweep = {{ n = [1, 2] }}
"""


def add_pipeline(world, *succeeding):
    folder = world.stack.folder
    for number in succeeding:
        (folder / f"ok.{number}").touch()
    (file := world.stack.work / "job.toml").write_text(PIPELINE.format(folder=folder))
    return world.client.add(file)["id"]


def summary(world, group):
    completed(world, group)
    world.client.fetch(group, world.stack.work)
    return (world.stack.work / "report/summary").read_text()


SUMMARY = f"1_n-1/score:1 {BIG}\n2_n-2/score:2 {BIG}\n"


def test_a_later_stage_reads_a_whole_sweep_and_data_stays_on_the_machine(make_world, production):
    world = make_world(production=production)
    world.vast.add("0.30")

    assert summary(world, add_pipeline(world, 1, 2)) == SUMMARY

    (rental,) = world.ledger.rentals()
    assert rental.bytes_in < BIG / 2


def test_retry_reruns_only_what_failed_and_what_follows_it(world):
    world.vast.add("0.30", stock=9)
    group = add_pipeline(world, 1)
    before = {job["name"]: job for job in world.stack.ended(group)["jobs"]}
    assert [job["status"] for job in before.values()] == ["completed"] * 2 + ["failed"] * 2
    (world.stack.folder / "ok.2").touch()

    retried = world.client.retry(group)["retried"]

    assert retried == [before["sweep n=2"]["id"], before["report"]["id"]]
    assert summary(world, group) == SUMMARY
    assert (world.stack.folder / "prepared").read_text() == "ran\n"


def test_it_runs_on_the_callers_own_machine_too(make_world):
    world = make_world(local_gpus="0")

    assert summary(world, add_pipeline(world, 1, 2)) == SUMMARY


@pytest.mark.parametrize("when", ["before it ends", "afterwards"])
def test_a_job_that_ran_in_place_passes_its_outputs_on(make_world, when):
    world = make_world(local_gpus="0")
    world.vast.add("0.30")
    parent, _ = (
        world.add(f"{world.held}; echo 1 > out", name="first", outputs=["out"]),
        world.started(),
    )
    if when == "afterwards":
        world.let_go()
        completed(world, parent)
    child = world.add(
        "cat in", inputs=[{"job": "first", "src": "out", "dst": "in"}], providers="vast"
    )
    world.let_go()

    completed(world, child)
    assert world.stack.log(child) == "1\n"


def test_outputs_that_a_waiting_job_needs_are_kept(make_world):
    world = make_world(retention=3600)
    world.vast.add("0.30", stock=9)
    parent = completed(world, world.add("echo 1 > out", outputs=["out"]))["id"]
    child = world.add("cat out", inputs=[{"job": parent, "src": "out"}], max_price=0.2)
    runtime = world.client._runtime
    runtime.settings = runtime.settings.model_copy(update={"retention": 0})

    retention.prune_artifacts(runtime)
    with pytest.raises(InputError, match=f"{child} still needs the outputs"):
        world.client.remove(parent)
    world.vast.add("0.10")

    completed(world, child)
    assert world.stack.log(child) == "1\n"
    retention.prune_artifacts(runtime)
    with pytest.raises(InputError, match="past GPUSCHED_RETENTION"):
        world.add("true", inputs=[{"job": parent, "src": "out"}])


def test_a_file_that_the_parent_did_not_write_fails_the_job_before_it_rents(world):
    world.vast.add("0.30")
    parent = world.ends(world.add("mkdir out; touch out/a", outputs=["out"]), "completed")["id"]

    child = world.add("true", inputs=[{"job": parent, "src": "out/b"}])

    assert "no stored output 'out/b'" in world.ends(child, "failed", "invalid")["reason"]
    assert len(world.ledger.rentals()) == 1


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"a": {"after": "b"}, "b": {"inputs": [{"job": "a", "src": "out"}]}}, "cycle: . *, which"),
        ({"a": {"after": "a"}}, "cycle: a, which comes after a"),
        ({"train": {}, "b": {"after": "trian"}}, "stages.b: .*'trian'; did you mean train"),
        ({"a": {}, "b": {"inputs": [{"job": "a", "src": "x"}]}}, "a has no output 'x'; .* are out"),
        ({"a": {"max_prize": 1}}, "stages.a: max_prize: unknown field"),
        ({"a/b": {}}, "'a/b' is not a name"),
        ({"a": {"group_max_cost": 1}}, "put it at the top"),
        ({"a": "true"}, "stages.a: expected a table"),
        ({}, "give from 1 to"),
    ],
)
def test_a_wrong_pipeline_is_refused_by_name_and_queues_nothing(make_stack, stages, words):
    client = make_stack().client

    with pytest.raises(InputError, match=words):
        client.add(command="true", outputs=["out"], stages=stages)

    assert client.status()["jobs"] == []


def test_a_stage_keeps_to_its_own_max_running(make_world):
    world = make_world()
    world.vast.add("0.30"), world.vast.add("0.30"), world.vast.add("0.30")
    stages = {"a": {"sweep": {"n": [1, 2]}, "max_running": 1}, "b": {}}
    group = world.add(world.held, stages=stages)

    world.started(2)
    found = world.stack.until(group, lambda each: "its stage already" in each["jobs"][1]["reason"])

    assert [job["status"] for job in found["jobs"]] == ["running", "pending", "running"]


def test_a_name_means_the_newest_job_or_group(make_stack):
    client = make_stack().client
    old, new = (client.add(command="true", name="run")["id"] for _ in range(2))
    assert client.show("run")["id"] == new
    client.remove("run")
    assert client.show("run")["id"] == old
    group = client.add(command="echo {n}", name="run", sweep={"n": [1]})["id"]
    client.add(command="true", name=old)

    assert (client.show("run")["id"], client.show(old)["id"]) == (group, old)
    assert client.show(client.add(command="true", after="run")["id"])["spec"]["after"] == [group]
