"""Starts one process: worker, embedded, beat or flower. Further arguments are Celery's."""

import os
import sys

from gpusched.errors import GpuschedError, InputError


def main(role: str, *arguments: str) -> None:
    from workers.app import app, runtime

    if role != "flower":
        runtime.require_schema()
    if role == "embedded":
        from workers.embedded import start_beat_and_exit_watch

        start_beat_and_exit_watch()
    if role in ("worker", "embedded"):
        name = f"--hostname=gpusched-{os.getpid()}@%h"
        app.start(["--quiet", "worker", name, "--without-mingle", "--without-gossip", *arguments])
    else:
        app.start(["--quiet", role, *arguments])


try:
    main(*sys.argv[1:])
except GpuschedError as error:
    print(f"gpusched: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError) else 1)
