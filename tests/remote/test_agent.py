"""The agent and the worker's side of it, on a real S3 server, with no scheduler."""

import ast
import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import asdict, replace
from urllib.parse import urlsplit

import pytest
import requests

from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import Download, Entry
from gpusched.remote import staging
from gpusched.remote.agent import http
from gpusched.remote.agent.bundle import bundle
from gpusched.remote.agent.client import AgentClient
from gpusched.remote.agent.inbox import Inbox
from gpusched.remote.agent.messages import OUTPUT_PARTS, Instructions, Record, Uploads
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.run import Output, Run
from gpusched.spec import PathRule
from tests.remote.conftest import AWKWARD_NAMES, contents, snapshot
from tests.support import saves
from tests.support.waiting import until

MB = 1 << 20


@pytest.fixture
def store(s3):
    return Artifacts(s3.url, 10**9)


class Machine:
    def __init__(self, order, inputs=None, restore=None, command=None, **fields):
        self.order, self.store, self.pointer, self.adopted = order, order.artifacts, restore, 0
        self.client, self.inbox = AgentClient(order.host), Inbox(self.store, order.label)
        self.run = run = Run(command=command or "until [ -e end ]; do sleep 0.1; done", **fields)
        files = [e for e in staging.layout(run, self.store, inputs, restore).entries if e.size]
        blobs = [entry.blob for entry in files]
        urls = self.store.bucket.sign("GET", blobs, 600)
        plan = Uploads(
            *(list(run.outputs), run.checkpoint, None),
            self.store.read_manifest(restore) if restore else [],
            *(0.1, 0.1, 0, 60, None, 1, 60, self.store.max_bytes, 10**9, True, False),
        )
        self.urls = self.inbox.sign(
            600, outputs=bool(run.outputs), checkpoints=bool(run.checkpoint)
        )
        downloads = dict(zip(blobs, map(Download, urls), strict=True))
        assert self.client.start(files, downloads, "all", (plan, self.urls), 60, 0.2)
        self.until(lambda status: not status.is_downloading)
        self.downloaded = self.client.downloaded()
        self.relayed = order.host.stage(run, self.store, inputs, restore, self.downloaded)
        order.host.start()
        until(lambda: (order.folder / "run/set-up").exists())

    def until(self, condition):
        def met():
            status, _ = self.client.exchange(Instructions(self.adopted))
            return status and condition(status) and status

        return until(
            met, what=lambda: [p.read_text() for p in self.order.folder.glob("agent/[ls]*")]
        )

    def save(self, folder, files):
        for name, content in files.items():
            (path := self.order.work / "ckpt" / folder / name).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return self.until(lambda s: s.record.save and s.record.save.name == folder).record

    def adopt(self, sequence):
        record = until(lambda: (r := self.inbox.latest().record).sequence >= sequence and r)
        self.pointer, _ = self.inbox.adopt_checkpoint(record, "job", self.pointer)
        self.adopted = record.sequence

    def finish(self):
        (self.order.work / "end").touch()
        return until(self.inbox.result).record


def test_the_bundle_needs_only_the_standard_library_of_python_3_10(tmp_path):
    (tmp_path / "code").write_bytes(data := bundle(with_pathspec=True))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if name.endswith(".py"):
                ast.parse(archive.read(name), feature_version=(3, 10))
    script = "import sys; sys.path[:0] = ['code']; import gpusched.remote.agent.main, pathspec"

    subprocess.run([sys.executable, "-ISc", script], cwd=tmp_path, check=True)


def test_any_tree_goes_there_and_back_over_connections_that_break(orders, store, s3, tmp_path):
    project = tmp_path / "project"
    (project / "data/empty").mkdir(parents=True)
    files = {name: os.fsencode(name) for name in AWKWARD_NAMES}
    files |= {"big": os.urandom(70 * MB), "twin": b"-rf", "nothing": b"", "skip.log": b"x"}
    files |= {f"medium-{n}": os.urandom(MB) for n in range(70)}  # too many for a part each
    for name, content in files.items():
        (project / "data" / name).write_bytes(content)
    (project / "data/twin").chmod(0o755)
    (project / "data/link").symlink_to("twin")
    inputs = snapshot(store, project, PathRule("data")).pointer
    s3.gateway.traffic.clear()
    s3.gateway.cuts, s3.gateway.cut_after = 2, 20 * MB

    rules = [Output("data", "back", ["*.log"])]
    machine = Machine(orders(store=store), inputs, outputs=rules)

    assert contents(machine.order.work / "data") == files | {"link": b"-rf"}
    assert (s3.gateway.cuts, machine.relayed < MB) == (0, True)
    assert s3.gateway.traffic["machine"] < 141 * MB  # nothing came twice
    s3.gateway.cuts = 2
    pulled = machine.inbox.adopt_outputs(machine.finish(), "job", rules)
    assert (s3.gateway.cuts, s3.gateway.traffic["worker"] < MB) == (0, True)
    store.download(pulled.pointer, tmp_path / "copy")
    del files["skip.log"]
    assert contents(tmp_path / "copy/back") == files | {"link": b"-rf"}
    assert os.access(tmp_path / "copy/back/twin", os.X_OK)
    assert (tmp_path / "copy/back/link").is_symlink() and (tmp_path / "copy/back/empty").is_dir()


def test_only_finished_saves_are_uploaded_once_each_in_bounded_room(orders, store, s3, tmp_path):
    first = Machine(orders(store=store), checkpoint="ckpt")
    size = 2 * MB
    first.adopt(first.save("checkpoint-1", saves.trainer_files(1, size)).sequence)
    machine = Machine(orders(store=store), restore=first.pointer, checkpoint="ckpt")
    s3.gateway.traffic.clear()

    for step in range(2, 8):  # with no worker, and keeping one earlier save
        if step > 3:
            subprocess.run(["rm", "-r", machine.order.work / f"ckpt/checkpoint-{step - 2}"])
        record = machine.save(f"checkpoint-{step}", saves.trainer_files(step, size))
    (machine.order.work / "ckpt/checkpoint-8").mkdir()
    (machine.order.work / "ckpt/checkpoint-8/model.safetensors").write_bytes(b"half")
    machine.until(lambda status: "no trainer_state.json" in (status.record.problem or ""))
    machine.adopt(record.sequence)

    assert s3.gateway.traffic["machine"] < 6 * 2 * size * 1.1
    assert len(s3.keys(f"uploads/{machine.order.label}")) < 6 * 4
    store.download(machine.pointer, tmp_path / "copy")
    assert contents(tmp_path / "copy") == {
        f"checkpoint-{step}/{name}": content
        for step in (1, 6, 7)
        for name, content in saves.trainer_files(step, size).items()
    }
    assert machine.inbox.adopt_checkpoint(replace(record, sequence=1), "job", first.pointer) is None


def test_a_machine_that_keeps_its_urls_cannot_change_what_was_accepted(orders, store, tmp_path):
    machine = Machine(orders(store=store), checkpoint="ckpt")
    files = saves.trainer_files(1, 2 * MB)
    machine.adopt(machine.save("checkpoint-1", files).sequence)
    machine.client.stop()

    for url in (machine.urls.record, *machine.urls.parts[OUTPUT_PARTS : OUTPUT_PARTS + 10]):
        http.put(url, [b"rubbish"], 7)

    store.download(machine.pointer, tmp_path / "copy")
    assert contents(tmp_path / "copy/checkpoint-1") == files


def test_a_url_reaches_one_object_in_one_way_and_expires(store, s3):
    s3.put("uploads/theirs/record", b"theirs")
    s3.put("jobs/theirs/outputs/0", b"theirs")
    s3.put("inputs/ours/0", b"ours")
    put = Inbox(store, "ours").sign(600, outputs=False, checkpoints=False).record
    (get,) = store.bucket.sign("GET", ["inputs/ours/0"], 600)

    def status(method, url, source="", **options):
        headers = {"x-amz-copy-source": source} if method == "PUT" else {}
        return requests.request(method, url, headers=headers, timeout=30, **options).status_code

    assert (status("PUT", put, data=b"{}"), status("GET", get)) == (200, 200)
    assert (status("GET", put), status("PUT", get, data=b"x"), status("DELETE", put)) == (403,) * 3
    for url, own in ((put, "uploads/ours/record"), (get, "inputs/ours/0")):
        for other in ("uploads/theirs/record", "jobs/theirs/outputs/0", ""):
            for method in ("GET", "PUT"):
                assert status(method, url.replace(own, other), data=b"x") == 403
    assert status("GET", get.replace(urlsplit(get).path, "/artifacts")) == 403
    assert status("PUT", put, f"/artifacts/{s3.prefix}/jobs/theirs/outputs/0") == 403
    assert s3.get("uploads/theirs/record") == s3.get("jobs/theirs/outputs/0") == b"theirs"
    (brief,) = store.bucket.sign("GET", ["inputs/ours/0"], 1)
    until(lambda: status("GET", brief) == 403)


def file(path="out/a", size=4, **fields):
    return list(Entry(path, "file", size, **{"blob": "b", **fields}))


def tree(*entries, blobs=None):
    return json.dumps({"entries": entries, "blobs": blobs or {"b": [[1, 4]]}}).encode()


RUBBISH = {
    "not JSON": b"\xff",
    "nested deeply": b"[" * 10**5,
    "a wrong type": tree(file(size="4")),
    "a negative offset": tree(file(offset=-1)),
    "a path upwards": tree(file("out/../../a")),
    "an absolute path": tree(file("/out/a")),
    "a NUL": tree(file("out/\0")),
    "half a character": tree(file("out/\ud800")),
    "a link that leads out": tree(list(Entry("out/l", "link", target="../../x"))),
    "a path through a link": tree(list(Entry("out/l", "link", target="a")), file("out/l/a")),
    "a path twice": tree(file(), file()),
    "more than was uploaded": tree(file(size=5)),
    "a part of another size": tree(file(size=5), blobs={"b": [[1, 5]]}),
    "a part that is not there": tree(file(), blobs={"b": [[2, 4]]}),
    "a part many times": tree(file(), blobs={"b": [[1, 4]], "c": [[1, 4]]}),
    "more than the limit": tree(file(size=10**10)),
    "another job's blob": tree(file(blob="jobs/theirs/outputs/0")),
    "a source's URL": tree(file(blob="s3://artifacts/ready")),
}
NOT_A_CHECKPOINT = {"nothing": tree(), "a torn archive": tree(file("model.pt"))}
NOT_AN_OUTPUT = {"another path": tree(file("train.py")), "an excluded one": tree(file("out/a.py"))}


def test_rubbish_is_refused_and_leaves_nothing(store, s3):
    inbox, rules = Inbox(store, "order"), [Output("out", exclude=["*.py"])]
    record = Record(sequence=1, checkpoint=0, outputs=0)
    s3.put("uploads/order/1", b"PK\3\4")

    def as_checkpoint():
        return inbox.adopt_checkpoint(record, "job", None)

    def as_outputs():
        return inbox.adopt_outputs(record, "job", rules)

    for adopt, more in ((as_checkpoint, NOT_A_CHECKPOINT), (as_outputs, NOT_AN_OUTPUT)):
        for name, manifest in (RUBBISH | more).items():
            s3.put("uploads/order/0", manifest)
            with pytest.raises(InvalidResponse):
                pytest.fail(f"{name} was taken as {adopt()}")
    assert s3.keys("jobs") == []
    for text in (b"", b"[]", json.dumps(asdict(record) | {"sent": -1}).encode(), b" " * MB + b"{}"):
        s3.put("uploads/order/record", text)
        with pytest.raises(InvalidResponse):
            inbox.latest()

    s3.put("uploads/order/record", b"{}")
    s3.put("uploads/order/0", tree(list(Entry("out", "folder")), file()))
    assert as_checkpoint() and not as_outputs().missing


def test_a_long_log_is_uploaded_whole(orders, store):
    machine = Machine(orders(store=store), command="seq 400000")

    record = until(machine.inbox.result).record

    expected = subprocess.run(["seq", "400000"], capture_output=True).stdout
    assert machine.inbox.read_log(0, record, 10 * MB) == expected
    assert machine.inbox.read_log(300_000, record, MB) == expected[300_000 : 300_000 + MB]
