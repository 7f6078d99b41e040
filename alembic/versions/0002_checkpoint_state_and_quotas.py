"""Checkpoint state, and the quotas of providers."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("checkpoint_details", sa.JSON(none_as_null=True)))
    op.add_column("orders", sa.Column("checkpoint_overdue_at", sa.Double()))
    op.add_column("orders", sa.Column("checkpoint_problem", sa.Text()))
    op.add_column("orders", sa.Column("awaited_save", sa.Text()))
    op.add_column("orders", sa.Column("warned_unsaved_at", sa.Double()))
    op.add_column("providers", sa.Column("searches", sa.JSON(none_as_null=True)))
    op.create_table(
        "quotas",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("allowance", sa.Integer(), nullable=False),
        sa.Column("remaining", sa.Integer(), nullable=False),
        sa.Column("resets_at", sa.Double(), nullable=False),
        sa.Column("spent_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_quotas")),
    )
