"""A real S3 server (SeaweedFS) on loopback, which checks signatures."""

import json
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import need
from tests.support.servers import free_port
from tests.support.waiting import until

BUCKET = "artifacts"
READER = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}


class Seaweed:
    def __init__(self):
        self.program = need("weed", "seaweedfs")
        self.port, self.secret = free_port(), secrets.token_hex(20)

    def env(self, port=None):
        """What a process needs to reach it, directly or by another port."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": "owner",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="seaweed-"))
        users = [
            ("owner", self.secret, ["Admin", "Read", "Write", "List"]),
            (*READER.values(), ["Read", "List"]),
        ]
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": may}
            for key, secret, may in users
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = [f"{part}.port" for part in ("master", "volume", "filer")]
        ports += [f"{name}.grpc" for name in (*ports, "s3.port")]
        options = [
            *("dir=.", "ip=127.0.0.1", "ip.bind=127.0.0.1", "master.telemetry=false"),
            *("master.volumeSizeLimitMB=4096", "volume.max=50", "volume.minFreeSpace=0"),
            *("s3", "s3.config=s3.json", "s3.port.iceberg=0", f"s3.port={self.port}"),
            *(f"{name}={free_port()}" for name in ports),
        ]
        with open(self.folder / "log", "wb") as log:
            argv = [self.program, "server", *(f"-{each}" for each in options)]
            self.process = subprocess.Popen(argv, cwd=self.folder, stdout=log, stderr=log)
        try:
            self._make_bucket()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _make_bucket(self):
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        self.client = client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.env()["AWS_ENDPOINT_URL"],
            aws_access_key_id="owner",
            aws_secret_access_key=self.secret,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

        def takes_an_object():
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                return client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(10**5))
            except (BotoCoreError, ClientError):
                return False

        for _ in range(2):  # a new server holds its second write up for some 20 s
            until(takes_an_object, what=(self.folder / "log").read_text)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Place:
    """An empty prefix in the server's bucket, reached through a gateway."""

    def __init__(self, server, gateway):
        self.server, self.gateway, self.prefix = server, gateway, secrets.token_hex(4)
        self.url, self.env = f"s3://{BUCKET}/{self.prefix}", server.env(gateway.port)

    def put(self, key, data):
        self.server.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}", Body=data)
        return f"{self.url}/{key}"

    def get(self, key):
        found = self.server.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")
        return found["Body"].read()

    def keys(self, folder=""):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{self.prefix}/{folder}"
        )
        found = (each["Key"] for page in pages for each in page.get("Contents", []))
        return sorted(key.partition("/")[2] for key in found if not key.endswith("/"))
