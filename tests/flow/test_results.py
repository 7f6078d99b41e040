"""Failures, retries, outputs and what must stay secret."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.needs import lacking
from tests.support.waiting import until


def test_retries_cover_a_failed_command_and_resume_from_its_checkpoint(world):
    world.vast.add("0.30")
    command = "echo x >> saved/tries; cp saved/tries out; [ $(wc -l < out) = 3 ] || exit 9"
    job_id = world.add(command, retries=1, checkpoint="saved", kind="on-demand", outputs=["out"])

    assert world.ends(job_id, "failed", "failed", "failed")["exit_code"] == 9
    world.client.fetch(job_id, world.stack.work)
    assert (world.stack.work / "out").read_text() == "x\nx\n"

    world.stack.cli("retry", job_id[:8])
    assert world.ends(job_id, "completed", "failed", "failed", "completed")["exit_code"] == 0


def test_failures_name_their_cause(make_world):
    world = make_world(max_concurrent_jobs=4, max_transfer_gb=0.001)
    for _ in range(4):
        world.vast.add("0.30")
    causes = {
        world.add(world.begin, setup="exit 4"): "setup exited with code 4",
        world.add("touch a", outputs=["a", "b"], retries=3): "no output b",
        world.add("head -c 2000000 /dev/zero > big", outputs=["big"]): "outputs lost",
    }
    linking = world.add("mkdir o; touch o/fine; ln -s ../../../log o/link", outputs=["o"])

    for job_id, words in causes.items():
        job = world.ends(job_id, "failed")
        assert words in job["reason"]
        assert len(job["orders"]) == 1
    assert not world.starts()
    assert "not fetched" in world.ends(linking, "completed")["reason"]
    assert len(world.client.fetch(linking, world.stack.work)["files"]) == 1


def test_outputs_that_cannot_be_stored_end_the_rental_and_are_never_rerun(make_world):
    world = make_world(output_grace=2)
    world.vast.add("0.30")
    fields = {"outputs": ["out"], "retries": 3, "unattended": "end"}
    job_id, _ = world.running(f"touch out; {world.held}", **fields)
    artifacts = world.stack.home / "artifacts"
    shutil.rmtree(artifacts, ignore_errors=True)
    artifacts.write_text("not a folder")
    world.let_go()

    job = world.ends(job_id, "failed", "outputs_lost")

    assert job["reason"].startswith("outputs lost")
    assert len(world.starts()) == 1


def test_a_full_disk_fails_as_such_with_its_log(make_world):
    world = make_world(provider_timeout=30)
    world.vast.add("0.30")
    booting = world.vast.fail("get", "hold", times=None)
    job_id = world.add("echo before; cat /dev/zero > fill")
    (rental,) = until(world.ledger.live)
    folder = world.markets.home(rental) / ".gpusched"
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder]).returncode:
        lacking("mounting a small tmpfs needs root")
    try:
        ending = world.vast.fail("delete", "hold")
        booting.clear()
        until(lambda: ending.hits, what=world.stack.logs)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
    ending.clear()

    assert "disk full" in world.ends(job_id, "failed", "failed")["reason"]
    assert world.stack.log(job_id).startswith("before\n")


def test_a_failed_machine_is_kept_until_cancelled(world):
    world.vast.add("0.30")
    job_id = world.add("echo clue > left; exit 1", keep_on_failure="1h")
    world.stack.event(job_id, "kept")

    assert "clue" in world.stack.cli("ssh", job_id, input="cat left; exit\n").stdout
    world.client.cancel(job_id)

    assert world.ends(job_id, "failed", "failed")["exit_code"] == 1


def test_keys_and_secrets_reach_only_where_they_belong(make_world):
    world = make_world(env={"GPUSCHED_SECRET_WANTED": "w4nted", "GPUSCHED_SECRET_OTHER": "0ther"})
    world.vast.add("0.30")
    key = world.vast.account.key
    (world.stack.work / ".env").write_text(f"VAST_API_KEY={key}\n")
    job_id, rental = world.running(f"env > seen; {world.held}", secrets=["WANTED"], inputs=["."])

    def all_bytes(folder):
        paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
        return subprocess.run(["cat", *filter(os.path.isfile, paths)], capture_output=True).stdout

    on_machine = all_bytes(world.markets.home(rental))
    world.let_go()
    world.ends(job_id, "completed")
    at_home = all_bytes(world.stack.home) + world.stack.logs().encode()

    assert b"WANTED=w4nted" in on_machine
    assert b"0ther" not in on_machine
    assert key.encode() not in on_machine + at_home
    assert b"w4nted" not in at_home


def test_a_hosts_log_cannot_drive_the_terminal_or_pass_its_limit(make_world):
    world = make_world(max_log_gb=0.001)
    world.vast.add("0.30")

    job_id = world.add(r"printf '\033]0;title\007\033[2Jplain\n'; yes | head -c 30000000")

    world.ends(job_id, "completed")
    log = world.stack.cli("logs", job_id).stdout
    assert log.startswith("plain\ny\n")
    assert log.endswith("the rest is not kept]\n")
    assert len(log) < 6_000_000


def test_retention_and_remove_delete_files_and_keep_costs(make_world):
    world = make_world(retention=2)
    world.vast.add("0.30")
    (world.stack.work / "input").write_text("x")
    job_id = world.add("echo log; touch out", inputs=["input"], outputs=["out"])
    cost_usd = world.ends(job_id, "completed")["cost_usd"]

    until(lambda: not [p for p in (world.stack.home / "artifacts").rglob("*") if p.is_file()])
    with pytest.raises(ValueError, match="GPUSCHED_RETENTION"):
        world.client.fetch(job_id)
    world.client.remove(job_id)

    assert world.client.status()["jobs"] == []
    assert world.client.costs()["total_usd"] == cost_usd > 0


def test_inputs_that_the_workers_store_lacks_fail_before_anything_is_rented(make_world):
    world = make_world(start=False)
    world.vast.add("0.30")
    (world.stack.work / "data").touch()
    job_id = world.add(inputs=["data"])

    world.stack.start(env={"GPUSCHED_STORAGE_URL": str(world.stack.folder / "elsewhere")})

    assert "GPUSCHED_STORAGE_URL" in world.ends(job_id, "failed", "invalid")["reason"]
    assert not world.ledger.rentals()


def test_inputs_that_vanish_after_the_purchase_end_the_machine(world):
    world.vast.add("0.30")
    (world.stack.work / "data").touch()
    in_flight = world.vast.fail("create", "hold", after=True)
    job_id = world.add(inputs=["data"])
    until(lambda: in_flight.hits)

    (world.stack.home / "artifacts/inputs").rename(world.stack.folder / "gone")
    in_flight.clear()

    assert "GPUSCHED_STORAGE_URL" in world.ends(job_id, "failed", "invalid")["reason"]
    assert len(world.ledger.rentals()) == 1


def test_nothing_is_rented_while_the_inputs_cannot_be_read(make_world):
    world = make_world(start=False)
    world.vast.add("0.30")
    (world.stack.work / "data").touch()
    job_id = world.add(inputs=["data"])
    store, aside = world.stack.home / "artifacts", world.stack.home / "aside"
    store.rename(aside), store.touch()

    world.stack.start()
    world.reason(job_id, "the artifact store")
    assert not world.ledger.rentals()

    (world.stack.home / "link").symlink_to(aside)
    (world.stack.home / "link").replace(store)
    world.ends(job_id, "completed", "completed")


def test_a_bug_in_the_last_fetch_does_not_keep_the_machine(make_world):
    world = make_world(start=False)
    world.vast.add("0.30")
    broken = "from gpusched.remote.host import Host; Host.pull_outputs = None"
    world.stack.spawn(sys.executable, "-c", f"{broken}; import workers.__main__", "worker")
    world.stack.beat()

    job = world.ends(world.add("touch out", outputs=["out"]), "failed", "outputs_lost")

    assert "crashed with TypeError" in job["reason"]


def test_fetch_gives_what_a_running_job_has_so_far(world):
    world.vast.add("0.30")
    growing = "(while :; do echo line >> out/log; sleep 0.01; done &)"
    command = f"mkdir out; echo 1 > out/best; : > out/log; {growing}; {world.held}"
    job_id, _ = world.running(command, outputs=["out", "later"])

    fetched = world.client.fetch(job_id, world.stack.work / "now")

    assert "still running" in fetched["notes"][0]
    assert (world.stack.work / "now/out/best").read_text() == "1\n"
    assert set((world.stack.work / "now/out/log").read_text().split()) <= {"line"}
    assert [path.name for path in (world.stack.work / "now").iterdir()] == ["out"]


def test_run_shows_the_progress_of_transfers_through_the_worker(make_world):
    world = make_world(start=False)
    world.vast.add("0.30", real_mbps=8)
    (world.stack.work / "data").write_bytes(bytes(7_000_000))
    flags = ["--inputs", "data", "--outputs", "data", "--probe-transfer-mb", 0, "--max-price", 1]

    said = world.stack.cli("run", "--command", "true", *flags).stderr

    assert "sending the inputs: " in said and "fetching the outputs: " in said
    assert " of 7.0 MB, " in said and " s left" in said
