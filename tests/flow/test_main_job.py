"""The whole flow, with real worker processes, on both stacks."""

from decimal import Decimal

import pytest


def kinds(job):
    return [event["kind"] for event in job["events"]]


def test_waits_for_the_price_then_rents_runs_and_books(markets, make_stack, production):
    vast = markets.market("vast")
    host = vast.add("0.41", gpu="RTX 4090", boot_s=0.5, disk_price=Decimal(0))
    env = markets.env("vast") | {"GPUSCHED_SECRET_TOKEN": "s3cret"}
    stack = make_stack(env, production)
    (stack.work / "data.txt").write_text("from home")
    stack.worker(), stack.worker(), stack.beat(), stack.beat()

    job_id = stack.add(
        'mkdir out; cat data.txt prepared > out/result; printf %s "$TOKEN$ODD" > out/env; echo hi',
        setup="echo ' and set up' > prepared",
        gpu="rtx4090",
        max_price=0.35,
        env={"ODD": "'$(x)\n"},
        secrets=["TOKEN"],
        inputs=["data.txt"],
        outputs=["out"],
    )
    stack.until(job_id, lambda job: job["reason"] == "cheapest RTX 4090 is $0.41/h, limit $0.35")
    assert not markets.ledger.rentals()

    vast.set_price(host, "0.30")
    job = stack.ended(job_id)

    assert (job["status"], job["exit_code"]) == ("completed", 0)
    (order,), (rental,) = job["orders"], markets.ledger.rentals()
    assert not markets.ledger.live()
    assert (order["provider"], order["usd_per_hour"]) == ("vast", 0.30)
    assert order["probe"]["network"]["download_mbps"] > 0
    two_seconds = 0.30 / 1800
    assert job["cost_usd"] == pytest.approx(float(rental.bill().total), abs=two_seconds)
    assert job["cost_usd"] > 0
    assert kinds(job)[:6] == ["queued", "matched", "rented", "ready", "probed", "started"]
    assert stack.log(job_id) == "hi\n"
    stack.client.fetch(job_id, stack.folder / "fetched")
    assert (stack.folder / "fetched/out/result").read_text() == "from home and set up\n"
    assert (stack.folder / "fetched/out/env").read_text() == "s3cret'$(x)\n"


def test_a_job_runs_in_place_on_a_local_gpu(make_stack, production):
    stack = make_stack(production=production, local_gpus="3")
    stack.client.migrate()

    done = stack.cli(
        "run", "--command", "echo gpu $CUDA_VISIBLE_DEVICES | tee here; exit 7", code=7
    )

    assert done.stdout.startswith("gpu 3\n")
    assert (stack.work / "here").read_text() == "gpu 3\n"
    assert not stack.running()


def test_relative_paths_in_settings_mean_the_same_to_the_embedded_workers(make_stack):
    stack = make_stack(local_gpus="0", database_url="sqlite:///jobs.db", storage_url="store")

    assert stack.cli("run", "--command", "echo hi").stdout.startswith("hi\n")
