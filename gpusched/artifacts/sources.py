"""Inputs that stay at their source. A job records only each file's URL, size and version."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from gpusched.artifacts.bucket import in_words, open_url, read_range, without_credentials
from gpusched.artifacts.object_stores import object_store
from gpusched.artifacts.trees import Download, Entry
from gpusched.errors import GpuschedError, InputError, ServiceError

if TYPE_CHECKING:
    from requests import Response

SCHEMES = ("s3", "gs", "gcs", "hf", "https")
_TIMEOUT_S = 60
_READ_BYTES = 1 << 20
_HUB_FILE = re.compile(r"hf://(\w+)s/(.+?)@([0-9a-f]+)/(.+)", re.DOTALL)
_PUBLIC, _PRIVATE = "public", "private"  # a Hub file's version, since its URL names its commit


class SourceChanged(InputError):
    def __init__(self, url: str) -> None:
        super().__init__(
            f"inputs: {without_credentials(url)} has changed or was deleted since the job was"
            " added; add the job again to use the new version"
        )


class File(NamedTuple):
    below: str  # its path under the URL that was listed; empty if that is the file itself
    url: str
    size: int
    version: str


def name_of(url: str) -> str:
    """What a file or folder is called in the work folder, unless the job says otherwise."""
    path = unquote(urlsplit(url).path) if url.startswith("https:") else url
    name = posixpath.basename(path.rstrip("/"))
    return name.partition("@")[0] if url.startswith("hf:") else name


def list_files(url: str) -> list[File]:
    """Raises FileNotFoundError, or the storage library's own error."""
    if url.startswith("https:"):
        return [_web_file(url)]
    found = list(_hub_files(url) if url.startswith("hf:") else _objects(url))
    if not found:
        raise FileNotFoundError
    return found


def _objects(url: str) -> Iterator[File]:
    filesystem, root = open_url(url)
    for path, facts in filesystem.find(root, detail=True).items():
        if not path.endswith("/"):
            whole = f"{url.partition('://')[0]}://{path}"
            yield File(path[len(root) :].lstrip("/"), whole, facts["size"], _version(facts))


def _version(facts: dict[str, Any]) -> str:
    return str(facts.get("generation") or facts["ETag"]).strip('"')


def _hub_files(url: str) -> Iterator[File]:
    from huggingface_hub import HfApi, HfFileSystem

    at = HfFileSystem(skip_instance_cache=True).resolve_path(url)
    repo = HfApi().repo_info(
        at.repo_id, repo_type=at.repo_type, revision=at.revision, files_metadata=True
    )
    version, top = _PRIVATE if repo.private or repo.gated else _PUBLIC, at.path_in_repo.strip("/")
    for each in repo.siblings or []:
        if not top or f"{each.rfilename}/".startswith(f"{top}/"):
            pinned = f"hf://{at.repo_type}s/{at.repo_id}@{repo.sha}/{each.rfilename}"
            yield File(each.rfilename[len(top) :].lstrip("/"), pinned, each.size, version)


def is_public_on_the_hub(url: str) -> bool:
    """Whether it is on Hugging Face, and can be read without a token."""
    try:
        return url.startswith("hf://") and {f.version for f in _hub_files(url)} == {_PUBLIC}
    except Exception:  # the library has errors of its own, and none proves that it is public
        return False


def _get(url: str, headers: dict[str, str] | None = None, *, follow: bool = True) -> "Response":
    """Never HEAD, which a signed URL does not allow. The body is read only if the caller does."""
    import requests

    headers = {"Accept-Encoding": "identity", **(headers or {})}
    response = requests.get(
        url, headers=headers, stream=True, timeout=_TIMEOUT_S, allow_redirects=follow
    )
    if response.ok:
        return response
    response.close()
    if response.status_code in (404, 410):
        raise FileNotFoundError
    raise OSError(f"HTTP {response.status_code} {response.reason}")


def _web_file(url: str) -> File:
    with _get(url) as response:
        return _described(url, response)


def _described(url: str, response: "Response") -> File:
    headers = response.headers
    if not headers.get("Content-Length", "").isdecimal():
        raise InputError(
            f"inputs: the server of {without_credentials(url)} does not give its size, so its"
            " version cannot be pinned; download it in setup"
        )
    name = next((name for name in ("ETag", "Last-Modified") if name in headers), None)
    return File("", url, int(headers["Content-Length"]), f"{name}: {headers[name]}" if name else "")


def _hub_url(entry: Entry) -> tuple[str, dict[str, str]]:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    found = _HUB_FILE.fullmatch(entry.blob)
    assert found
    kind, repo, commit, path = found.groups()
    headers = build_hf_headers() if entry.version == _PRIVATE else {}
    return hf_hub_url(repo, path, repo_type=kind, revision=commit), headers


@contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except GpuschedError:
        raise
    except FileNotFoundError:
        raise SourceChanged(url) from None
    except Exception as error:  # each library has errors of its own
        where = without_credentials(url)
        raise ServiceError(f"inputs: cannot read {where}: {in_words(error)}") from None


def check_unchanged(urls: Iterable[str], entries: Sequence[Entry]) -> None:
    """Raises SourceChanged, or ServiceError. `urls` are those that `entries` were listed from."""
    pinned = {e.blob: (e.size, e.version) for e in entries if e.is_at_source}
    pinned = {url: facts for url, facts in pinned.items() if not url.startswith("hf:")}
    current: dict[str, tuple[int, str]] = {}
    for url in urls if pinned else ():
        if url.partition("://")[0] in set(SCHEMES) - {"hf"}:
            with _reading(url):
                current |= {each.url: (each.size, each.version) for each in list_files(url)}
    for url, facts in pinned.items():
        if current.get(url) != facts:
            raise SourceChanged(url)


def download_of(entry: Entry, lifetime_s: float) -> Download | None:
    """What lets a machine download the file. None if that would take one of the user's keys."""
    with _reading(entry.blob):
        if entry.blob.startswith("hf:"):
            url, headers = _hub_url(entry)
            if not headers:
                return Download(url)
            with _get(url, headers, follow=False) as response:  # large files get a signed URL
                signed = urljoin(url, response.headers.get("Location", ""))
            return Download(signed) if urlsplit(signed).netloc != urlsplit(url).netloc else None
        if entry.blob.startswith("https:"):
            header, _, version = entry.version.partition(": ")
            return (
                None
                if "@" in urlsplit(entry.blob).netloc
                else Download(entry.blob, header, version)
            )
        filesystem, path = open_url(entry.blob)
        server = object_store(filesystem, path)
        if server is None or not server.can_sign:
            return None
        header = "ETag" if entry.blob.startswith("s3:") else "x-goog-generation"
        return Download(server.sign("GET", path, lifetime_s), header, entry.version)


def stream(entry: Entry) -> Iterator[bytes]:
    """The file's contents, through this process. Raises SourceChanged before the last of them."""
    with _reading(entry.blob):
        left, held = entry.size, b""
        for chunk in _chunks(entry):
            yield held
            left, held = left - len(chunk), chunk
            if left < 0:
                break
        if left:
            raise SourceChanged(entry.blob)
        yield held


def _chunks(entry: Entry) -> Iterator[bytes]:
    url, pin = entry.blob, (entry.size, entry.version)
    if url.startswith(("https:", "hf:")):
        is_web = url.startswith("https:")
        with _get(*((url, {}) if is_web else _hub_url(entry))) as response:
            if is_web and _described(url, response)[2:] != pin:
                raise SourceChanged(url)
            yield from response.raw.stream(_READ_BYTES, decode_content=False)
        return
    filesystem, path = open_url(url)

    def check() -> None:
        facts = filesystem.info(path)
        if (facts["size"], _version(facts)) != pin:
            raise SourceChanged(url)

    check()
    yield from read_range(filesystem, path, 0, entry.size)
    check()
