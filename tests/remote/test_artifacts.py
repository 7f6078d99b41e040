import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusched.artifacts.store import Artifacts
from gpusched.errors import InputError, ServiceError
from gpusched.spec import PathRule
from gpusched.text import PrintableStream, printable
from tests.remote.conftest import contents, snapshot


@pytest.fixture
def project(tmp_path):
    files = {
        ".gitignore": "\ufeff*.log\r\ndata/\r\n",
        ".env": "KEY=1",
        ".git/config": "",
        "home/db": "",
        "train.py": "train",
        "run.log": "",
        "data/rows": "rows",
        "lib/.gitignore": "!keep.log\nbuild\n",
        "lib/.env.local": "KEY=1",
        "lib/keep.log": "",
        "lib/other.log": "",
        "lib/build/x": "",
        "lib/notes.md": "",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (PathRule(".", None, ("*.md", ".gitignore")), {"train.py", "lib/keep.log"}),
        (PathRule("lib", "x"), {"x/.gitignore", "x/keep.log", "x/notes.md"}),
        (PathRule("data"), {"data/rows"}),
        (PathRule("run.log", "."), {"run.log"}),
        (PathRule("../project/data/rows", "a/b"), {"a/b"}),
    ],
)
def test_what_a_snapshot_holds(artifacts, project, tmp_path, rule, expected):
    artifacts.download(snapshot(artifacts, project, rule).pointer, tmp_path / "copy")
    assert set(contents(tmp_path / "copy")) == expected


def test_snapshot_is_named_by_its_contents(any_artifacts, project, tmp_path):
    first = snapshot(any_artifacts, project, PathRule("train.py"))
    (project / "train.py").write_text("train")
    assert snapshot(any_artifacts, project, PathRule("train.py")) == first
    (project / "train.py").write_text("TRAIN")
    assert snapshot(any_artifacts, project, PathRule("train.py")).pointer != first.pointer
    any_artifacts.download(first.pointer, tmp_path / "copy")
    assert (contents(tmp_path / "copy"), first.bytes) == ({"train.py": b"train"}, 5)
    any_artifacts.remove(first.pointer)
    with pytest.raises(ServiceError):
        any_artifacts.download(first.pointer, tmp_path / "copy")


@pytest.mark.parametrize(
    ("src", "words"),
    [
        ("absent", "does not exist"),
        (".env", "never sent"),
        ("home/db", "never sent"),
        ("file:///tmp", "or a URL of"),
        ("simplecache::s3://bucket/x", "or a URL of"),
    ],
)
def test_bad_inputs(artifacts, project, src, words):
    with pytest.raises(InputError, match=f"^inputs: .*{words}"):
        snapshot(artifacts, project, PathRule(src))


def test_a_snapshot_is_on_the_disk_before_it_is_named(artifacts, project, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))

    pointer = snapshot(artifacts, project, PathRule(".")).pointer

    folder = artifacts.bucket.folder / pointer
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= set(synced)


def test_inputs_past_the_limit(project, tmp_path):
    with pytest.raises(InputError, match="exclude some"):
        snapshot(Artifacts(str(tmp_path / "store"), 3), project, PathRule("."))


def test_a_remote_producer_names_urls_only(artifacts, s3, tmp_path):
    theirs = Artifacts(f"{s3.url}/theirs", 10**9).bucket
    for key in ("set/a", "set/deep/b", "set/.env", "set2/c", "one"):
        theirs.write(key, [key.encode()])
    rules = [PathRule(f"{s3.url}/theirs/set"), PathRule(f"{s3.url}/theirs/one", "x/y")]
    artifacts.download(snapshot(artifacts, None, *rules).pointer, tmp_path / "copy")
    expected = {"set/a": b"set/a", "set/deep/b": b"set/deep/b", "x/y": b"one"}
    assert contents(tmp_path / "copy") == expected
    for src, words in (("copy", "storage URL"), (f"{s3.url}/theirs/absent", "does not exist")):
        with pytest.raises(InputError, match=words):
            snapshot(artifacts, None, PathRule(src))


def test_log_gives_each_byte_once_across_retries_and_attempts(any_artifacts):
    assert list(any_artifacts.read_log("job")) == []
    for attempt, offset, data in [(2, 0, b"ab"), (2, 0, b"abcd"), (2, 0, b"ab"), (2, 2, b"cde")]:
        any_artifacts.append_log("job", attempt, offset, data)
    pieces = list(any_artifacts.read_log("job"))
    assert b"".join(data for _, data in pieces) == b"abcde"
    any_artifacts.append_log("job", 10, 0, b"XY")
    any_artifacts.append_log("job2", 1, 0, b"other")
    assert [data for _, data in any_artifacts.read_log("job", pieces[-1][0])] == [b"XY"]
    assert any_artifacts.tail_log("job", 4) == b"deXY"
    any_artifacts.remove_job("job")
    assert [any_artifacts.tail_log(job, 99) for job in ("job", "job2")] == [b"", b"other"]


def test_job_id_cannot_leave_its_folder(artifacts):
    artifacts.append_log("job", 1, 0, b"kept")
    for job_id in ("..", "../jobs", "*", "."):
        artifacts.remove_job(job_id)
    assert artifacts.tail_log("job", 9) == b"kept"


def test_failed_write_stores_nothing(any_artifacts):
    def breaking():
        yield bytes(9 << 20)
        assert any_artifacts.bucket.keys("a") != ["a/b"]
        raise InputError("broken")

    with pytest.raises(InputError):
        any_artifacts.bucket.write("a/b", breaking())
    assert any_artifacts.bucket.keys("a") == []
    any_artifacts.check()


def test_unusable_store_is_a_service_error_without_its_password(tmp_path, s3):
    (tmp_path / "file").touch()
    for url in (str(tmp_path / "file"), "s3://no-such-bucket", "nonsense://me:hunter2@host/x"):
        with pytest.raises(ServiceError) as caught:
            Artifacts(url, 1).check()
        assert "hunter2" not in str(caught.value)


def test_printable_drops_escape_sequences():
    log = "\x1b[1;31mred\x1b[0m\t\x1b]52;c;cHduZWQ=\x07é\x9b\x08\u202e\r\n\x1bc".encode() + b"\xff"
    assert printable(log) == "red\té\r\n\ufffd"
    for cut in range(len(log)):
        stream = PrintableStream()
        assert stream.feed(log[:cut]) + stream.feed(log[cut:], final=True) == printable(log)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([b"\x1b", b"[", b"]", b"1", b"m", b"\x07", b"\xc2", b"\x9b"])))
def test_no_control_character_survives_any_split(chunks):
    stream = PrintableStream()
    assert ("".join(map(stream.feed, chunks)) + stream.feed(b"", final=True)).isprintable()
