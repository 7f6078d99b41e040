import subprocess
import sys
from decimal import Decimal

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from gpusched.store import jobs, orders, prices, schema, steps
from gpusched.store.database import Database
from gpusched.store.models import Base, Job, PricePoint
from gpusched.store.states import AllocationState, InstanceState, InvalidTransition, JobStatus, Step
from tests.support.orders import new_order

HOUR, DAY = 3600, 86400


@pytest.fixture
def database(request, production, tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    if production:
        url = request.getfixturevalue("postgres").new_database().replace(":", "+psycopg:", 1)
    database = Database(url)
    schema.migrate(database)
    yield database
    database.engine.dispose()


def add_order(database, name, job_id, *claims, **columns):
    with database.write() as session:
        if not session.scalar(select(Job).where(Job.id == job_id)):
            session.add(Job(id=job_id, name="", spec={}, origin={}, shape="", created_at=0))
            session.flush()
        orders.add(session, [new_order(name, job_id, claims=claims, **columns)])


def test_the_head_revision_equals_the_models(database):
    assert ScriptDirectory.from_config(schema.alembic_config()).get_heads() == [schema.HEAD]
    assert schema.revision(database) == schema.HEAD
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_new_sqlite_file_is_private_even_in_an_open_folder(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/db")
    schema.require_current(database)

    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("db", "db-wal")} == {0o600}
    database.engine.dispose()


def test_the_database_itself_refuses_a_double(database):
    add_order(database, "first", "job", "offer")

    with pytest.raises(IntegrityError):
        add_order(database, "same job", "job", "other offer")
    with pytest.raises(IntegrityError):
        add_order(database, "same offer", "other job", "offer")
    with pytest.raises(IntegrityError):
        add_order(database, "closed yet not terminated", "third job", closed_at=1)
    add_order(database, "closed", "job", state="terminated", closed_at=1, attempt={"live": False})


def test_a_change_of_state_that_the_table_lacks_is_refused(database):
    add_order(database, "order", "job", state="booting")

    with database.write() as session:
        ((instance, _, allocation),) = orders.lock(session, ["order"])
        with pytest.raises(InvalidTransition):
            instance.state = InstanceState.REQUESTED  # which would buy a second machine
        with pytest.raises(InvalidTransition):
            allocation.state = AllocationState.RUNNING
        with pytest.raises(InvalidTransition):
            jobs.get(session, "job").status = JobStatus.COMPLETED


def test_a_step_is_claimed_once_and_a_lost_token_cannot_write(database):
    add_order(database, "order", "job")

    def claim(token, now):
        with database.write() as session:
            claimed = steps.claim(session, Step.LAUNCH, "order", token, now, lease_s=30)
        return claimed and claimed[0]

    first = claim(0, now=100)
    assert claim(0, now=101) is None
    assert claim(1, now=129) is None
    second = claim(1, now=131)
    with database.write() as session:
        assert not steps.fence(session, first, first.instance)
        assert steps.fence(session, second, second.instance)


def test_old_prices_are_thinned_to_the_last_of_each_bucket(database):
    now = 500 * DAY
    times = [*range(now - 400 * DAY, now - 8 * DAY, 6 * HOUR), *range(now - DAY, now, 60)]
    with database.write() as session:
        prices.record(session, "vast", {("L4", 1, "spot"): (Decimal(1), 1)}, lambda *_: True, now)
        (series,) = prices.series(session)
        session.add_all(
            PricePoint(series_id=series.id, at=at, usd_per_hour=Decimal(at)) for at in times
        )

    with database.write() as session:
        prices.roll_up(session, series.id, now)
        kept = [int(at) for at, _ in prices.history(session, series.id, 0)]

    assert [at for at in kept if at >= now - 6 * HOUR] == list(range(now - 6 * HOUR, now + 1, 60))
    assert {at % 900 for at in kept if now - DAY <= at < now - 6 * HOUR} == {840}
    assert {at % DAY for at in kept if at < now - 30 * DAY} == {18 * HOUR}
    assert now - 367 * DAY < kept[0] < now - 366 * DAY


def test_several_first_uses_at_once_make_one_database(tmp_path):
    code = f"from gpusched import Client; Client(home={str(tmp_path)!r}).add(command='true')"
    racers = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]

    assert [racer.wait() for racer in racers] == [0, 0, 0]
    with Database(f"sqlite:///{tmp_path}/gpusched.db").read() as session:
        assert len(session.scalars(select(Job)).all()) == 3
