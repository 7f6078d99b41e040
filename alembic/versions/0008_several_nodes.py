"""Jobs on several nodes. Each node has an attempt of its own, so the rank moves there."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def _partial(name: str, columns: list[str], where: str, *, unique: bool = False) -> None:
    only = sa.text(where)
    op.create_index(
        name, "attempts", columns, unique=unique, sqlite_where=only, postgresql_where=only
    )


def upgrade() -> None:
    op.add_column("attempts", sa.Column("gang_id", sa.Text()))
    op.add_column("attempts", sa.Column("rank", sa.Integer(), nullable=False, server_default="0"))
    op.drop_index("uq_attempts_live_job", "attempts")
    _partial("uq_attempts_live_job", ["job_id", "rank"], "live", unique=True)
    _partial("ix_attempts_gang", ["gang_id"], "gang_id IS NOT NULL")
    op.drop_index("uq_allocations_rank", "allocations")
    op.drop_column("allocations", "rank")
    op.create_index("uq_allocations_attempt", "allocations", ["attempt_id"], unique=True)
    op.add_column("allocations", sa.Column("set_up_at", sa.Double()))
    op.add_column("allocations", sa.Column("outputs", sa.JSON(none_as_null=True)))
    op.add_column("instances", sa.Column("private_address", sa.Text()))
