"""Starts one process: worker, embedded, beat or flower. Further arguments are Celery's."""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gpusched import logs
from gpusched.errors import GpuschedError, InputError

if TYPE_CHECKING:
    from gpusched.runtime import Runtime


def show_life(role: str, home: Path) -> None:
    """Touch a file at each turn of the main loop, for a probe that costs next to nothing."""
    from celery import signals

    pulse = signals.heartbeat_sent if role == "worker" else signals.after_task_publish
    pulse.connect(lambda **_: (home / f"{role}.alive").touch(), weak=False)


def require_writes(runtime: "Runtime") -> None:
    """A worker that cannot start on a full disk ends what is overdue each time that it tries."""
    from gpusched.periodic import emergency
    from gpusched.store.database import NotWritable

    try:
        with runtime.db.write() as session:
            session.connection()
    except NotWritable:
        emergency.end_overdue(runtime)
        raise


def main(role: str, *arguments: str) -> None:
    gc.disable()  # loading makes no garbage, and looking for some is a fifth of the start
    from gpusched.settings.warnings import warn_about_settings
    from workers.tasks import app, runtime

    gc.freeze()
    gc.set_threshold(10_000)  # a step makes thousands of objects that die with it
    gc.enable()
    logs.configure(as_json=runtime.settings.log_json)  # Celery warns before it sets logging up
    if role == "flower":
        from workers.flower_view import prepare_flower

        prepare_flower()
    else:
        runtime.require_schema()
    if role in ("worker", "embedded"):
        require_writes(runtime)
    if role in ("worker", "beat"):
        show_life(role, runtime.settings.home)
    if role == "embedded":
        from workers.embedded import serve

        serve()
    elif role == "worker":
        warn_about_settings()
        name = f"--hostname=gpusched-{os.getpid()}@%h"
        app.start(["--quiet", "worker", name, "--without-mingle", "--without-gossip", *arguments])
    else:
        app.start(["--quiet", role, *arguments])


try:
    main(*sys.argv[1:])
except GpuschedError as error:
    print(f"gpusched: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError) else 1)
