"""Direct transfers, their progress, and parking."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("instances", sa.Column("estimated_stop_at", sa.Double()))
    for column in (
        sa.Column("parks", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("route", sa.Text()),
        sa.Column("agent", sa.JSON(none_as_null=True)),
        sa.Column("urls_renewed_at", sa.Double()),
        sa.Column("progress", sa.JSON(none_as_null=True)),
        sa.Column("progress_at", sa.Double()),
    ):
        op.add_column("allocations", column)
