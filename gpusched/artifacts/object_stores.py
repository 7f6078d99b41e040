"""What fsspec lacks for S3 and Google Cloud Storage: signed URLs, and copies made by the server.

Paths are "bucket/key". Each service's own errors pass through.
"""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, Literal
from urllib.parse import quote

Method = Literal["GET", "PUT"]
Part = tuple[str, int]  # a path and its size

LEAST_PART_BYTES = 5 << 20  # S3's rule for every part but the last
COPIES_AT_ONCE = 8
COPY_SOURCE = "x-amz-copy-source"
_LARGEST_S3_COPY = 5 * 10**9
_S3_COPY_RANGE = 1 << 30
_MOST_GCS_PARTS = 32


class ObjectStore(ABC):
    can_sign = True
    has_temporary_keys = False  # its URLs then expire with those keys

    @abstractmethod
    def sign(self, method: Method, path: str, lifetime_s: float) -> str:
        """A URL that allows this one method on this one object."""

    @abstractmethod
    def concatenate(self, path: str, parts: Sequence[Part]) -> None:
        """Make an object from others. No byte passes through this process."""

    def confine_uploads(self, folder: str) -> bool:
        """Make sure that a PUT's URL allows no reading. False if the server cannot be made to.

        It may write and delete objects in `folder` to find out.
        """
        return True

    def abort_uploads(self, prefix: str, begun_before: float) -> None:  # noqa: B027  (optional)
        """Drop the parts of unfinished uploads, which are billed but not listed."""


def object_store(filesystem: Any, path: str) -> ObjectStore | None:
    """For the bucket of `path`. None for any other kind of file system."""
    if "s3" in filesystem.protocol:
        return _s3(filesystem, path.partition("/")[0])
    return _Gcs(filesystem) if "gs" in filesystem.protocol else None


class _S3(ObjectStore):
    def __init__(self, filesystem: Any, bucket: str) -> None:
        import botocore.session
        from botocore.config import Config

        # A redirect corrects an ordinary call's region, but not a signed URL's.
        headers = filesystem.call_s3("list_objects_v2", Bucket=bucket, MaxKeys=0)
        region = headers["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        session = botocore.session.Session(profile=filesystem.kwargs.get("profile"))
        if filesystem.key:
            session.set_credentials(filesystem.key, filesystem.secret, filesystem.token)
        options = {"endpoint_url": filesystem.endpoint_url, **filesystem.client_kwargs}
        config = Config(
            signature_version=botocore.UNSIGNED if filesystem.anon else "s3v4",
            read_timeout=900,  # a copy is answered when it is done
            max_pool_connections=COPIES_AT_ONCE**2,
        )
        options |= {"config": config} | ({"region_name": region} if region else {})
        self._filesystem = filesystem
        self._client = session.create_client("s3", **options)
        keys = None if filesystem.anon else session.get_credentials()
        self.has_temporary_keys = bool(keys and keys.token)
        self._is_confined: bool | None = None
        self._confining = threading.Lock()

    def confine_uploads(self, folder: str) -> bool:
        """Some servers obey an unsigned x-amz-copy-source, which turns a PUT into a copy of any
        object. For those the header is signed as empty, which S3 itself would refuse."""
        with self._confining:
            if self._is_confined is None:
                is_lax = self._can_copy(folder)
                if is_lax:
                    self._client.meta.events.register("before-sign.s3.PutObject", _forbid, "forbid")
                self._is_confined = not (is_lax and self._can_copy(folder))
            return self._is_confined

    def _can_copy(self, folder: str) -> bool:
        import requests

        source, target = (f"{folder}/check-{secrets.token_hex(8)}" for _ in range(2))
        content = secrets.token_bytes(16)
        try:
            self._filesystem.pipe_file(source, content)
            header = {COPY_SOURCE: f"/{quote(source)}"}
            answer = requests.put(self.sign("PUT", target, 60), headers=header, timeout=60)
            if answer.status_code in (429, 500, 502, 503, 504):
                raise OSError(f"HTTP {answer.status_code} for a signed URL")
            return answer.ok and self._filesystem.cat_file(target) == content
        finally:
            with suppress(Exception):
                for path in (source, target):
                    self._filesystem.rm_file(path)

    def sign(self, method: Method, path: str, lifetime_s: float) -> str:
        operation, lifetime_s = f"{method.lower()}_object", max(round(lifetime_s), 1)
        return str(self._client.generate_presigned_url(operation, _located(path), lifetime_s))

    def concatenate(self, path: str, parts: Sequence[Part]) -> None:
        client, target = self._client, _located(path)
        first, size = parts[0]
        if len(parts) == 1 and size <= _LARGEST_S3_COPY:
            client.copy_object(**target, CopySource=_located(first))
            return
        sources: list[dict[str, Any]] = [{"CopySource": _located(each)} for each, _ in parts]
        if len(parts) == 1:
            ranges = ((at, min(at + _S3_COPY_RANGE, size)) for at in range(0, size, _S3_COPY_RANGE))
            sources = [sources[0] | {"CopySourceRange": f"bytes={a}-{b - 1}"} for a, b in ranges]
        target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]

        def copy(number: int) -> dict[str, Any]:
            done = client.upload_part_copy(**target, PartNumber=number, **sources[number - 1])
            return {"PartNumber": number, "ETag": done["CopyPartResult"]["ETag"]}

        try:
            with ThreadPoolExecutor(COPIES_AT_ONCE) as threads:
                copied = list(threads.map(copy, range(1, len(sources) + 1)))
            client.complete_multipart_upload(**target, MultipartUpload={"Parts": copied})
        except BaseException:
            with suppress(Exception):
                client.abort_multipart_upload(**target)
            raise

    def abort_uploads(self, prefix: str, begun_before: float) -> None:
        bucket, _, key = prefix.partition("/")
        paginator = self._client.get_paginator("list_multipart_uploads")
        for page in paginator.paginate(Bucket=bucket, Prefix=key):
            for each in page.get("Uploads", []):
                if self._begun_at(bucket, each) < begun_before:
                    self._client.abort_multipart_upload(
                        Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"]
                    )

    def _begun_at(self, bucket: str, upload: dict[str, Any]) -> float:
        if "Initiated" in upload:
            return float(upload["Initiated"].timestamp())
        # Some services date only the parts.
        found = self._client.list_parts(
            Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
        )
        dates = (part["LastModified"].timestamp() for part in found.get("Parts", []))
        return float(max(dates, default=float("inf")))


_s3 = cache(_S3)


def _forbid(request: Any, **_: Any) -> None:
    request.headers[COPY_SOURCE] = ""


def _located(path: str) -> dict[str, Any]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


class _Gcs(ObjectStore):
    def __init__(self, filesystem: Any) -> None:
        from google.oauth2.service_account import Credentials

        self._filesystem, self._keys = filesystem, filesystem.credentials.credentials
        # Without a private key, each of a job's many URLs would take a call to Google.
        self.can_sign = isinstance(self._keys, Credentials)

    def sign(self, method: Method, path: str, lifetime_s: float) -> str:
        endpoint = self._filesystem.base.removesuffix("/storage/v1/")
        bucket, _, key = path.partition("/")
        blob = self._client.bucket(bucket).blob(key)
        expiry = timedelta(seconds=max(round(lifetime_s), 1))
        return str(blob.generate_signed_url(expiry, endpoint, method, version="v4"))

    @cached_property
    def _client(self) -> Any:
        from google.cloud.storage import Client

        return Client(None, self._keys)

    def concatenate(self, path: str, parts: Sequence[Part]) -> None:
        filesystem, paths = self._filesystem, [each for each, _ in parts]
        if len(paths) == 1:
            filesystem.cp_file(paths[0], path)
            return
        drafts: list[str] = []
        try:
            while len(paths) > _MOST_GCS_PARTS:
                drafts.append(f"{path}.{secrets.token_hex(4)}")
                filesystem.merge(drafts[-1], paths[:_MOST_GCS_PARTS])
                paths[:_MOST_GCS_PARTS] = drafts[-1:]
            filesystem.merge(path, paths)
        finally:
            for draft in drafts:
                with suppress(FileNotFoundError):
                    filesystem.rm_file(draft)
