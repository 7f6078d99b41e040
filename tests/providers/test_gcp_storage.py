"""gs:// as the artifact store, through gcsfs and an emulator on loopback."""

import json
import random
import socket

import fsspec.config
import google.auth
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from gcp_storage_emulator.server import create_server
from google.oauth2.service_account import Credentials

from gpusched.artifacts import inputs
from gpusched.artifacts.store import Artifacts
from gpusched.errors import ServiceError
from gpusched.remote.agent import http
from gpusched.spec import PathRule
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    port, connect, strays = free_port(), socket.socket.connect, []

    def connect_to_loopback(self, address):
        if address[0] != "127.0.0.1":
            strays.append(address)
            raise OSError("only loopback is allowed")
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
    monkeypatch.setattr(google.auth, "default", lambda **_: pytest.fail("looked for credentials"))
    options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "gs", options)
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="lab"):
        yield {"FSSPEC_GS": json.dumps(options)}  # for other processes
    assert strays == []


def test_inputs_and_logs_go_in_come_back_and_are_removed(tmp_path):
    store = Artifacts("gs://lab/gpusched", 10**8)
    store.check()
    weights = random.Random(1).randbytes(9 << 20)  # more than one upload block
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "weights.bin").write_bytes(weights)
    rules = [PathRule(src="weights.bin")]
    snapshot = inputs.snapshot(store.bucket, tmp_path / "job", rules, tmp_path / "home", 10**8)
    store.append_log("job-1", 1, 0, b"one\n")
    store.append_log("job-1", 1, 0, b"one\ntwo\n")

    elsewhere = Artifacts("gs://lab/gpusched", 10**8)
    elsewhere.download(snapshot.pointer, tmp_path / "out")
    assert (tmp_path / "out" / "weights.bin").read_bytes() == weights
    assert b"".join(data for _, data in elsewhere.read_log("job-1")) == b"one\ntwo\n"

    store.remove_job("job-1")
    store.remove(snapshot.pointer)
    assert elsewhere.tail_log("job-1", 100) == b""
    with pytest.raises(ServiceError):
        elsewhere.download(snapshot.pointer, tmp_path / "again")


def test_a_service_accounts_key_signs_urls_and_the_server_joins_the_parts(monkeypatch):
    bucket = Artifacts("gs://lab/gpusched", 10**8).bucket
    assert not bucket.can_sign
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    )
    account = {"client_email": "a@example.invalid", "token_uri": "-", "private_key": key}
    keys = Credentials.from_service_account_info(account)
    keys.token = "not checked"
    monkeypatch.setattr(bucket.locate("")[0].credentials, "credentials", keys)
    names = [f"parts/{number}" for number in range(40)]  # more than one call can join

    for number, url in enumerate(bucket.sign("PUT", names, 60)):
        assert "X-Goog-Signature=" in url
        http.put(url, [b"%02d" % number], 2)
    bucket.copy("whole/0", [(name, 2) for name in names])
    bucket.copy("whole/1", [(names[1], 2)])

    assert bucket.can_sign and bucket.sizes("whole") == {"whole/0": 80, "whole/1": 2}
    with http.get(bucket.sign("GET", ["whole/0"], 60)[0], 0, 80) as response:
        assert response.read() == b"".join(b"%02d" % number for number in range(40))
    assert bucket.read_small("whole/1", 100) == b"01" and bucket.stored_at("whole/1")


def test_a_missing_bucket_is_a_service_error():
    with pytest.raises(ServiceError, match="gs://typo"):
        Artifacts("gs://typo/gpusched", 10**8).check()
