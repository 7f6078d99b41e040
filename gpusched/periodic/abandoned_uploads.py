"""Deletes the uploads that no job will ever use, which a bucket would bill for."""

import logging
from collections import defaultdict

from gpusched.artifacts import incoming, trees
from gpusched.errors import ServiceError
from gpusched.remote.agent import inbox
from gpusched.runtime import Runtime
from gpusched.store import orders

log = logging.getLogger(__name__)

ABANDONED_AFTER_S = 2 * 86400  # no upload that is under way has been idle for so long


def delete(runtime: Runtime) -> None:
    bucket, long_ago = runtime.artifacts.bucket, runtime.now() - ABANDONED_AFTER_S
    try:
        _delete_inboxes(runtime)
        incoming.delete_old(bucket, runtime.now())
        for prefix in ("inputs/", "jobs/", f"{incoming.PREFIX}/"):
            bucket.abort_uploads(prefix, long_ago)
        for pointer, keys in _by_folder(bucket.keys("inputs")).items():
            # An `add` that was interrupted.
            if (
                trees.manifest_key(pointer) not in keys
                and max(map(bucket.stored_at, keys)) < long_ago
            ):
                bucket.delete_all(pointer)
    except ServiceError as error:
        log.warning("abandoned uploads were not deleted: %s", error)


def _delete_inboxes(runtime: Runtime) -> None:
    """A machine may write there until its URLs expire, long after its order has closed."""
    bucket = runtime.artifacts.bucket
    found = _by_folder(bucket.keys(inbox.PREFIX))
    with runtime.db.read() as session:  # after the listing, so that each one's order is known
        in_use = orders.open_folders(session) if found else set()
    for folder, keys in found.items():
        label = folder.rpartition("/")[2]
        if label.startswith(runtime.label_prefix) and label not in in_use:
            bucket.delete(keys)


def _by_folder(keys: list[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for key in keys:
        folders[key.rpartition("/")[0]].append(key)
    return folders
