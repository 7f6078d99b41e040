"""Checking and upgrading the schema."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import inspect, select, text

from gpusched.errors import ServiceError
from gpusched.store.database import Database, explained
from gpusched.store.models import Worker

if TYPE_CHECKING:
    from alembic.config import Config

# Known here so that the usual start never imports Alembic. A test holds it equal to the head.
HEAD = "0008"
_MIGRATION_LOCK = 0x67707573


def revision(database: Database) -> str | None:
    with database.read() as session:
        if not inspect(session.connection()).has_table("alembic_version"):
            return None
        found: str | None = session.scalar(text("SELECT version_num FROM alembic_version"))
        return found


def alembic_config() -> "Config":
    from alembic.config import Config

    package = Path(__file__).parent.parent
    scripts = next(
        folder
        for folder in (package / "_migrations", package.parent / "alembic")
        if (folder / "env.py").exists()
    )
    config = Config()
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config


def migrate(database: Database) -> list[tuple[str, int]]:
    """Upgrade to the head. Any number of processes may do so at once.

    Returns the host and process id of each worker that was running on the earlier schema.
    """
    from alembic import command

    config = alembic_config()
    with explained(), ExitStack() as stack:
        if database.file:
            # Two first connections would race to switch the new file to WAL.
            lock = stack.enter_context(open(f"{database.file}.lock", "w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileExistsError):  # it will hold our SSH key, and the home may be open
                Path(database.file).touch(0o600, exist_ok=False)
        _refuse_newer(revision(database))
        connection = stack.enter_context(database.engine.begin())
        if not database.embedded:
            connection.execute(text("SET LOCAL statement_timeout = 0"))
            connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
        is_older = revision(database) not in (None, HEAD)
        alive = select(Worker.host, Worker.pid).where(Worker.alive_until > database.now())
        outdated = [(host, pid) for host, pid in connection.execute(alive)] if is_older else []
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return outdated


def require_current(database: Database) -> list[tuple[str, int]]:
    """SQLite is migrated on first use; a shared database only when its operator says so.

    Returns what `migrate` does.
    """
    is_new = database.file and _is_empty(Path(database.file))
    found = None if is_new else revision(database)
    if found == HEAD:
        return []
    if database.embedded:
        return migrate(database)
    _refuse_newer(found)
    raise ServiceError(
        f"the database has schema {found or 'none'} and this version needs {HEAD}: "
        "run `gpusched migrate`"
    )


def _is_empty(file: Path) -> bool:
    return not file.exists() or not file.stat().st_size


def _refuse_newer(found: str | None) -> None:
    from alembic.script import ScriptDirectory

    known = {
        script.revision for script in ScriptDirectory.from_config(alembic_config()).walk_revisions()
    }
    if found is not None and found not in known:
        raise ServiceError(
            f"the database has schema {found}, from a newer gpusched: upgrade this one "
            "(`pip install --upgrade` with its path or git URL), then run `gpusched migrate`"
        )
