"""Whether this host could look after a rental, and keep its results."""

import shutil
from pathlib import Path

from gpusched.errors import ServiceError
from gpusched.runtime import Runtime

LEAST_FREE_BYTES = 256_000_000
LEAST_FREE_SHARE = 0.02  # on a disk so small that this is less


def full_disk(runtime: Runtime) -> str | None:
    """What to tell the user, if the disk of the home or of the artifact store is full."""
    for folder in (runtime.settings.home, runtime.artifacts.bucket.folder):
        if folder and folder.exists() and _is_full(folder):
            return f"the disk that holds {folder} is full; nothing is rented until you free space"
    return None


def _is_full(folder: Path) -> bool:
    usage = shutil.disk_usage(folder)
    return usage.free < min(LEAST_FREE_BYTES, usage.total * LEAST_FREE_SHARE)


def obstacle_to_renting(runtime: Runtime) -> str | None:
    """Trouble on this host that would otherwise be found on a machine that already bills."""
    if full := full_disk(runtime):
        return full
    if not shutil.which("ssh"):
        return f"ssh is not on the PATH of the worker on {runtime.host}; install it"
    try:
        runtime.ssh_keys[0].key_file()
        runtime.artifacts.check()
    except OSError as error:
        return f"the SSH key cannot be written to {error.filename}: {error.strerror}"
    except ServiceError as error:
        return str(error)
    return None
