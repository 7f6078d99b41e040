"""What `add`, `doctor` and housekeeping do with a bucket."""

import os
import random

import pytest

from gpusched import InputError
from gpusched.periodic import abandoned_uploads
from tests.support.s3 import BUCKET, READER

WRONG = {
    "check the bucket's name": {"GPUSCHED_STORAGE_URL": "s3://typo/x"},
    "check AWS_ACCESS_KEY_ID": {"AWS_SECRET_ACCESS_KEY": "not-the-right-one"},
    "allow listing, reading, writing": READER,
}


@pytest.fixture
def stack(make_stack, s3):
    return make_stack(s3.env, storage_url=s3.url)


@pytest.mark.parametrize("advice", WRONG)
def test_a_wrong_bucket_key_or_permission_is_found_before_renting(stack, advice):
    client, env = stack.client, stack.env | WRONG[advice]

    added = stack.cli("add", "--command", "true", "--max-price", 1, env=env, code=None)

    assert added.returncode and advice in added.stderr and "not-the-right" not in added.stderr
    assert client.status()["jobs"] == []


def test_doctor_tries_a_signed_url(stack, s3):
    def check():
        return next(c for c in stack.client.doctor()["checks"] if c["name"] == "artifact store")

    assert "machines transfer directly" in check()["detail"]
    s3.gateway.refuse = lambda caller, _: b"" if caller == "machine" else None
    assert check()["result"] == "failed"
    assert s3.keys() == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"outputs": {"src": "out", "dst": "s3://typo/out"}}, "check the bucket's name"),
        ({"outputs": {"src": "out", "dst": "https://example.invalid/out"}}, "not a bucket's URL"),
        ({"outputs": {"src": "out", "dst": "STORE/jobs/x"}}, "inside the artifact store"),
        ({"inputs": {"src": ".", "dst": "s3://artifacts/x"}}, "leaves the work folder"),
    ],
)
def test_a_bad_destination_is_refused(stack, s3, fields, words):
    ((name, rule),) = fields.items()
    with pytest.raises(InputError, match=words):
        stack.add(**{name: [rule | {"dst": rule["dst"].replace("STORE", s3.url)}]})


def test_one_changed_file_is_nearly_all_that_is_uploaded_again(stack, s3):
    chance = random.Random(1)
    (stack.work / "weights").write_bytes(chance.randbytes(20_000_000))
    for number in range(200):
        (stack.work / f"image-{number:03}").write_bytes(chance.randbytes(100_000))
    first = stack.add(inputs=["."], name="first")
    (stack.work / "image-100").write_bytes(b"changed, and in its size too")
    s3.gateway.traffic.clear()

    stack.add(inputs=["."], name="second")

    assert s3.gateway.traffic["worker"] < 40_000_000 / 5
    stack.client.remove(first)
    (pointer,) = {key.rpartition("/")[0] for key in s3.keys("inputs")}
    copies = stack.client._runtime.artifacts.download(pointer, stack.folder / "copy")
    assert len(copies) == 202
    assert all(path.read_bytes() == (stack.work / path.name).read_bytes() for path in copies)


def test_add_shows_the_progress_of_a_slow_upload(stack, s3):
    (stack.work / "data").write_bytes(os.urandom(3_000_000))
    s3.gateway.mbps = {"worker": 8}

    said = stack.cli("add", "--command", "true", "--inputs", "data").stderr

    assert "uploading the inputs: " in said and " of 3.0 MB, " in said


def test_abandoned_uploads_are_deleted(stack, s3, monkeypatch):
    runtime, client = stack.client._runtime, s3.server.client
    (stack.work / "data").write_text("data")
    stack.add(inputs=["data"])
    s3.put("uploads/gs-another-installation/0", b"x")
    kept = s3.keys()
    s3.put(f"uploads/{runtime.label_prefix}closed/0", b"x")
    s3.put("inputs/interrupted/0", b"x")
    upload = {"Bucket": BUCKET, "Key": f"{s3.prefix}/jobs/x/outputs/0"}
    upload["UploadId"] = client.create_multipart_upload(**upload)["UploadId"]
    client.upload_part(**upload, PartNumber=1, Body=b"x")

    def unfinished():
        return client.list_multipart_uploads(Bucket=BUCKET, Prefix=s3.prefix).get("Uploads", [])

    abandoned_uploads.delete(runtime)
    assert (set(s3.keys()) - set(kept), len(unfinished())) == ({"inputs/interrupted/0"}, 1)
    monkeypatch.setattr(abandoned_uploads, "ABANDONED_AFTER_S", -5)
    abandoned_uploads.delete(runtime)
    assert (s3.keys(), unfinished()) == (kept, [])
