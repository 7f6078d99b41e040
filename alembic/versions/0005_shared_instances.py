"""Instances that run several jobs, in turn or at once. Existing ones are never shared."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for column in (
        sa.Column("holder_id", sa.Text()),
        sa.Column("reuse_key", sa.Text()),
        sa.Column("capacity", sa.JSON(none_as_null=True)),
        sa.Column("setup_key", sa.Text()),
        sa.Column("split", sa.JSON(none_as_null=True)),
        sa.Column("idle_since", sa.Double()),
        sa.Column("idle_until", sa.Double()),
    ):
        op.add_column("instances", column)
    op.execute("UPDATE instances SET holder_id = id")
    for column in (
        sa.Column("gpus", sa.JSON(none_as_null=True)),
        sa.Column("staging_at", sa.Double()),
        sa.Column("setup_s", sa.Double()),
        sa.Column("left_at", sa.Double()),
        sa.Column("joined", sa.JSON(none_as_null=True)),
        sa.Column("billed_usd", sa.BigInteger()),
    ):
        op.add_column("allocations", column)
    op.create_index("ix_jobs_name", "jobs", ["name"])
