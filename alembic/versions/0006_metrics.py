"""Metrics, GPU samples, early stopping, the names of workers' secrets, and gaps in prices."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "curves",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("from_file", sa.Boolean(), nullable=False),
        sa.Column("axis", sa.Text(), nullable=False),
        sa.Column("last_step", sa.Double(), nullable=False),
        sa.Column("last_value", sa.Double()),
        sa.Column("points", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_curves_job_id"),
        sa.PrimaryKeyConstraint("job_id", "name", name="pk_curves"),
    )
    op.add_column(
        "jobs", sa.Column("stopped_early", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    for column in (
        sa.Column("max_idle_s", sa.Double()),
        sa.Column("polled_at", sa.Double()),
        sa.Column("activity", sa.JSON(none_as_null=True)),
        sa.Column("idle_since", sa.Double()),
        sa.Column("metrics_cursor", sa.JSON(none_as_null=True)),
    ):
        op.add_column("allocations", column)
    op.add_column("workers", sa.Column("secrets", sa.JSON(none_as_null=True)))
    op.add_column("price_points", sa.Column("unseen", sa.Boolean()))
