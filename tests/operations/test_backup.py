"""Backup and restore, by the very commands that docs/operating.md gives."""

import re
import shutil
import subprocess
from collections import Counter

import pytest

from gpusched import InputError
from tests.operations.support import ROOT, after_gate
from tests.support.needs import need
from tests.support.waiting import until


def run_documented(stack, title, **variables):
    """As pasted into a shell, which does not stop at an error."""
    manual = (ROOT / "docs/operating.md").read_text()
    (script,) = re.findall(rf"```sh\n# {title}\n(.*?)```", manual, re.DOTALL)
    places = {"ARTIFACTS": stack.home / "artifacts", "BACKUP": stack.folder / "my backup"}
    env = stack.env | {name: str(path) for name, path in (places | variables).items()}
    subprocess.run(["sh", "-c", script], env=env, cwd=stack.folder, check=True)


@pytest.fixture
def database(production):
    need("pg_dump", "postgresql") if production else need("sqlite3")
    return "PostgreSQL" if production else "SQLite"


def test_a_slip_of_the_operators_spoils_neither_backup_nor_database(
    make_stack, production, database, tmp_path
):
    stack, empty = make_stack(production=production), tmp_path / "empty"
    (empty / "artifacts").mkdir(parents=True)
    (stack.work / "data").touch()
    first = stack.add(inputs=["data"])
    run_documented(stack, f"Back up {database}")
    stack.add()

    nowhere = {"GPUSCHED_HOME": empty, "GPUSCHED_DATABASE_URL": "", "BACKUP": tmp_path / "other"}
    for action, slip in (("Back up", {}), ("Back up", nowhere), ("Restore", {"BACKUP": empty})):
        with pytest.raises(subprocess.CalledProcessError):
            run_documented(stack, f"{action} {database}", **slip)
    assert stack.client.status()["counts"]["pending"] == 2

    fresh = make_stack(production=production)
    fresh.home.rmdir()
    run_documented(fresh, f"Restore {database}", BACKUP=stack.folder / "my backup")
    assert [job["id"] for job in fresh.client.status()["jobs"]] == [first]
    assert list(fresh.home.glob("artifacts/inputs/*/manifest"))
    assert production or fresh.home.stat().st_mode & 0o777 == 0o700


def test_an_old_backup_keeps_results_repeats_later_work_and_ends_nothing_unasked(
    markets, vast, make_stack, production, database, tmp_path
):
    stack = make_stack(markets.env("vast"), production, max_concurrent_jobs=5)
    client, worker = stack.client, stack.start()
    ran, gate = tmp_path / "ran", tmp_path / "gate"
    dear = vast.add("3.00", gpu="H100 SXM", vram_gb=80)

    def add(name, command="true", **fields):
        return stack.add(
            f"echo {name} >> '{ran}'; {command}", max_price=0.35, reuse=False, **fields
        )

    finished = add("finished", "echo kept | tee result", outputs=["result"])
    running = add("running", after_gate(gate))
    steady = add("steady", after_gate(tmp_path / "last gate"))
    waiting = add("waiting", gpu="H100")
    stack.ended(finished), stack.event(running, "started"), stack.event(steady, "started")
    run_documented(stack, f"Back up {database}")

    gate.touch()
    vast.set_price(dear, "0.30")
    later = add("later", "sleep 600", gpu="RTX 4090")
    assert [stack.ended(each)["status"] for each in (running, waiting)] == ["completed"] * 2
    until(lambda: "later" in ran.read_text())
    vast.set_price(dear, "3.00")
    bought = len(markets.ledger.rentals())

    worker.kill(), worker.wait()
    client._runtime.db.engine.dispose()
    shutil.rmtree(stack.home / "artifacts")
    run_documented(stack, f"Restore {database}")
    worker = stack.start()

    until(lambda: any(note.startswith("ORPHAN") for note in client.status()["notes"]))
    assert [e for e in client.events(history=True, timeout=0) if e["kind"] == "orphan"]
    with pytest.raises(InputError):
        client.show(later)
    client.fetch(finished, tmp_path / "fetched")
    assert (tmp_path / "fetched/result").read_text() == stack.log(finished) == "kept\n"

    (tmp_path / "last gate").touch()
    assert stack.ended(steady)["status"] == "completed"

    vast.set_price(dear, "0.30")
    for job_id in (running, waiting):
        stack.until(job_id, lambda job: "gpusched reap" in job["reason"])
    assert [orphan["outcome"] for orphan in client.reap()["orphans"]] == ["listed"]
    assert (len(markets.ledger.live()), len(markets.ledger.rentals())) == (1, bought)

    stack.cli("reap", "--yes")

    assert [stack.ended(each)["status"] for each in (running, waiting)] == ["completed"] * 2
    assert not markets.ledger.live()
    runs = Counter(ran.read_text().split())
    assert runs == {"finished": 1, "steady": 1, "later": 1, "running": 2, "waiting": 2}
