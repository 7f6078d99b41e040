"""An S3-compatible server (moto) on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import requests

from tests.support.servers import free_port
from tests.support.waiting import until


@dataclass
class S3:
    url: str  # of an empty bucket
    env: dict  # what another process needs to reach it


@contextmanager
def s3_server():
    """While it runs, this process's environment points at it."""
    port = free_port()
    import s3fs  # `make quick` does not install it, and has skipped the test by now

    endpoint = f"http://127.0.0.1:{port}"
    env = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def bucket_made():
        try:
            return requests.put(f"{endpoint}/artifacts", timeout=30).ok
        except requests.ConnectionError:
            return False

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        mock.patch.dict(os.environ, env),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            until(bucket_made, what="moto's server")
            s3fs.S3FileSystem.clear_instance_cache()  # a kept one knows an earlier endpoint
            yield S3("s3://artifacts", env)
        finally:
            server.kill()
