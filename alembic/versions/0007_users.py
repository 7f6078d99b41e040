"""Users with their tokens and secrets, and an owner for jobs, groups, attempts and alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "users",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("is_admin", sa.Boolean(), nullable=False),
        sa.Column("daily_budget_usd", sa.BigInteger()),
        sa.Column("monthly_budget_usd", sa.BigInteger()),
        sa.Column("max_machines", sa.Integer()),
        sa.Column("grants", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("removed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_users"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("user_name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("parent_id", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("revoked_at", sa.Double()),
        sa.ForeignKeyConstraint(["user_name"], ["users.name"], name="fk_tokens_user_name"),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
    )
    op.create_table(
        "secrets",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("ciphertext", sa.LargeBinary(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "name", name="pk_secrets"),
    )
    for table in ("jobs", "groups", "attempts", "alerts"):
        op.add_column(
            table, sa.Column("owner", sa.Text(), nullable=False, server_default="default")
        )
    op.create_index("ix_jobs_owner", "jobs", ["owner", "seq"])
    op.create_index("ix_attempts_owner", "attempts", ["owner", "created_at"])
    for name, column in (("idle", "idle_since"), ("unsaved", "checkpoint_overdue_at")):
        where = sa.text(f"{column} IS NOT NULL")  # every `status` looks for these
        op.create_index(
            f"ix_allocations_{name}",
            "allocations",
            [column],
            sqlite_where=where,
            postgresql_where=where,
        )
    op.add_column("events", sa.Column("owner", sa.Text(), nullable=True))
