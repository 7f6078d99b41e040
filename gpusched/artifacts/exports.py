"""Copies the outputs whose `dst` is a bucket URL from the artifact store to that URL."""

import posixpath
from collections.abc import Callable, Iterator, Sequence

from gpusched.artifacts import trees
from gpusched.artifacts.bucket import Bucket
from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.store import Artifacts
from gpusched.artifacts.trees import Entry, is_within, joined
from gpusched.errors import Forbidden, InputError
from gpusched.spec import PathRule

_MOST_LINKS_IN_A_ROW = 8


def _destination(rule: PathRule) -> tuple[Bucket, str]:
    """The bucket, and the key that `dst` names in it."""
    scheme, _, path = (rule.dst or "").partition("://")
    bucket, _, key = path.partition("/")
    return Bucket(f"{scheme}://{bucket}", "the bucket"), key


def check(rule: PathRule) -> None:
    """Raises ServiceError unless the destination can be written."""
    url = rule.dst or ""
    is_top = url.count("/") == 2
    Bucket(url if is_top else url.rpartition("/")[0], "the bucket").check()


def export(
    artifacts: Artifacts,
    pointer: str,
    rule: PathRule,
    subfolder: str,
    tracker: Tracker,
    may_write: Callable[[str], bool],
) -> None:
    """Safe to repeat. `subfolder` keeps the runs of a sweep apart.

    Raises Forbidden, before any file is written, unless `may_write` accepts the URL of each.
    """
    bucket, key = _destination(rule)
    store, manifest = artifacts.bucket, artifacts.read_manifest(pointer)
    files = []
    for below, entry in _files(manifest, rule):
        folder, name = (key, below) if below else posixpath.split(key)
        parts = folder.rstrip("/"), subfolder, name or posixpath.basename(rule.src)
        files.append(entry._replace(path="/".join(filter(None, parts))))
    top = "/".join((rule.dst or "").split("/")[:3])
    for url in (f"{top}/{entry.path}" for entry in files):
        if not may_write(url):
            raise Forbidden(f"{url} is not below a URL that is open to the job's owner")
    # A file that is a whole blob can be copied by the server.
    sizes = store.sizes(pointer) if bucket.shares_a_server_with(store) else {}
    with tracker.tracking(f"copying the outputs to {rule.dst}", trees.total_bytes(files)):
        for entry in files:
            if sizes.get(entry.blob) == entry.size:
                bucket.copy(entry.path, [(entry.blob, entry.size)], store)
                tracker.add(entry.size)
        rest = [entry for entry in files if sizes.get(entry.blob) != entry.size]
        for entry, chunks in artifacts.read_tree(rest):
            bucket.write(entry.path, tracker.counted(chunks), entry.size)


def _files(manifest: Sequence[Entry], rule: PathRule) -> Iterator[tuple[str, Entry]]:
    """The rule's files by their paths below `src`. A bucket has no links, so they are followed."""
    from pathspec import GitIgnoreSpec  # slow to import

    excluded = GitIgnoreSpec.from_lines(rule.exclude)

    def under(top: str, below: str, depth: int) -> Iterator[tuple[str, Entry]]:
        for entry in (each for each in manifest if is_within(each.path, top)):
            name = joined(below, posixpath.relpath(entry.path, top))
            if entry.kind == "file" and (name == "." or not excluded.match_file(name)):
                yield "" if name == "." else name, entry
            elif entry.kind == "link" and depth < _MOST_LINKS_IN_A_ROW:
                target = joined(posixpath.dirname(entry.path) or ".", entry.target)
                if not is_within(entry.path, target):
                    yield from under(target, name, depth + 1)

    for count, found in enumerate(under(rule.src, ".", 0)):
        if count >= trees.MAX_FILES:
            raise InputError(f"the links in {rule.src} lead to over {trees.MAX_FILES:,} files")
        yield found
