"""Split each order into an instance, an attempt and an allocation, which all keep its id."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TEXT, INT, BIG, FLOAT, BOOL = sa.Text(), sa.Integer(), sa.BigInteger(), sa.Double(), sa.Boolean()
JSON, STATE = sa.JSON(none_as_null=True), sa.String(20)

# An order's command has ended, and its results are still to be fetched or its machine is kept.
# `held` costs nothing where keep_on_failure is unset, since its step then goes on to the teardown.
COLLECTING = "step = 'settle_cost' AND live AND fetch_pending"
HELD = """step = 'settle_cost' AND live AND teardown_began_at IS NULL AND started_at IS NOT NULL
    AND end_reason IN ('failed', 'outputs_lost')"""
ON_MACHINE = f"closed_at IS NULL AND (step = 'monitor_order' OR {COLLECTING} OR {HELD})"
OFF_MACHINE = f"closed_at IS NULL AND NOT coalesce({ON_MACHINE}, false)"
INSTANCE_STATE = f"""CASE
    WHEN closed_at IS NOT NULL THEN 'terminated'
    WHEN {ON_MACHINE} THEN 'ready'
    WHEN step = 'launch_job' AND create_sent_at IS NULL THEN 'requested'
    WHEN step = 'launch_job' THEN 'unconfirmed'
    WHEN step = 'await_ready' THEN 'booting'
    WHEN step = 'probe_network' THEN 'probing'
    ELSE 'terminating' END"""
ALLOCATION_STATE = f"""CASE
    WHEN closed_at IS NULL AND step IN ('launch_job', 'await_ready', 'probe_network') THEN 'pending'
    WHEN closed_at IS NULL AND step = 'monitor_order' THEN CASE
        WHEN started_at IS NULL THEN 'staging'
        WHEN stop_sent_at IS NULL THEN 'running'
        ELSE 'stopping' END
    WHEN closed_at IS NULL AND {COLLECTING} THEN 'collecting'
    WHEN closed_at IS NULL AND {HELD} THEN 'held'
    WHEN end_reason IN ('preempted', 'lost', 'bad_host', 'no_funds') THEN 'lost'
    ELSE 'done' END"""
BOOKED = "rent_usd + disk_usd + traffic_usd + fees_usd"
COMMITTED = f"""CASE
    WHEN closed_at IS NULL THEN reserved_usd
    WHEN billed_usd IS NOT NULL AND (bill_final OR billed_usd > {BOOKED}) THEN billed_usd
    ELSE {BOOKED} END"""


def required(**types):
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def optional(kind, names):
    return [sa.Column(name, kind) for name in names.split()]


def leased():
    return [
        *required(id=TEXT, state=STATE, message_at=FLOAT, transfer=BOOL, token=INT),
        *required(lease_until=FLOAT, woken=BOOL, retry_count=INT),
        sa.Column("next_run_at", FLOAT),
        sa.Column("last_error", TEXT),
    ]


def lease_of_order(is_active):
    """The row that runs the order's next step takes its schedule. Its message is sent again."""
    return {
        "message_at": "0",
        "next_run_at": f"CASE WHEN {is_active} THEN next_run_at END",
        "transfer": f"CASE WHEN {is_active} THEN transfer ELSE false END",
        "lease_until": f"CASE WHEN {is_active} THEN lease_until ELSE 0 END",
        "retry_count": f"CASE WHEN {is_active} THEN setbacks ELSE 0 END",
        "last_error": f"CASE WHEN {is_active} THEN trouble END",
    }


def references(table, column, target):
    name = op.f(f"fk_{table}_{column}")
    return sa.ForeignKeyConstraint([column], [f"{target}.id"], name=name)


def create(name, key, *parts, indexed=""):
    table = op.create_table(name, *parts, sa.PrimaryKeyConstraint(*key, name=op.f(f"pk_{name}")))
    for column in indexed.split():
        op.create_index(op.f(f"ix_{name}_{column}"), name, [column])
    return table


def partial_index(name, table, column, where, unique=False):
    only = {"sqlite_where": sa.text(where), "postgresql_where": sa.text(where)}
    op.create_index(name, table, [column], unique=unique, **only)


def copy_orders(table, **sources):
    """A column that is not named in `sources` comes from the order's column of the same name."""
    names = [column.name for column in table.columns]
    values = ", ".join(sources.get(name, name) for name in names)
    op.execute(f"INSERT INTO {table.name} ({', '.join(names)}) SELECT {values} FROM orders")


def split_instances():
    instances = create(
        "instances",
        ["id"],
        *leased(),
        *required(label=TEXT, provider=TEXT, rental=BOOL, offer=JSON, offer_id=TEXT, kind=TEXT),
        *required(created_at=FLOAT, bid_checked_at=FLOAT, bytes_in=BIG, bytes_out=BIG),
        *required(rent_usd_per_hour=BIG, disk_usd_per_hour=BIG, earlier_rent_usd=BIG),
        *required(bill_final=BOOL),
        *optional(TEXT, "account host_id worker_host machine_id machine_state host_key"),
        *optional(JSON, "earlier_machines access ports probe"),
        *optional(FLOAT, "closed_at quoted_at create_sent_at create_done_at timer_at"),
        *optional(FLOAT, "teardown_began_at terminate_sent_at alarmed_at seen_at changed_at"),
        *optional(FLOAT, "absent_since held_from held_until rent_from rent_until"),
        *optional(BIG, "billed_usd"),
        sa.UniqueConstraint("label", name=op.f("uq_instances_label")),
        sa.CheckConstraint(
            "(state = 'terminated') = (closed_at IS NOT NULL)", name=op.f("ck_instances_closed")
        ),
        indexed="closed_at",
    )
    op.create_index("ix_instances_machine", "instances", ["provider", "machine_id"])
    partial_index("ix_instances_due", "instances", "next_run_at", "next_run_at IS NOT NULL")
    lease = lease_of_order(OFF_MACHINE)
    copy_orders(instances, state=INSTANCE_STATE, bid_checked_at="reviewed_at", **lease)


def split_attempts():
    attempts = create(
        "attempts",
        ["id"],
        *required(id=TEXT, job_id=TEXT, number=INT, live=BOOL, placement=JSON, created_at=FLOAT),
        *required(base_work_s=FLOAT, progressed=BOOL, committed_usd=BIG, carried_usd=BIG),
        *optional(TEXT, "group_id stop_reason stop_detail end_reason end_detail funded_by"),
        *optional(FLOAT, "stop_asked_at ended_at funded_until"),
        references("attempts", "job_id", "jobs"),
        indexed="job_id group_id",
    )
    partial_index("uq_attempts_live_job", "attempts", "job_id", "live", unique=True)
    copy_orders(attempts, number="attempt", committed_usd=COMMITTED, carried_usd="0")


def split_allocations():
    allocations = create(
        "allocations",
        ["id"],
        *leased(),
        *required(attempt_id=TEXT, rank=INT, instance_id=TEXT, folder=TEXT, elapsed_s=FLOAT),
        *required(log_offset=BIG, followed_until=FLOAT, exited_cleanly=BOOL),
        *optional(FLOAT, "started_at unreachable_since stop_sent_at checkpoint_due_at"),
        *optional(FLOAT, "checkpoint_overdue_at warned_unsaved_at"),
        *optional(TEXT, "checkpoint_problem awaited_save"),
        *optional(INT, "exit_code"),
        references("allocations", "attempt_id", "attempts"),
        references("allocations", "instance_id", "instances"),
        indexed="instance_id",
    )
    op.create_index("uq_allocations_rank", "allocations", ["attempt_id", "rank"], unique=True)
    partial_index("ix_allocations_due", "allocations", "next_run_at", "next_run_at IS NOT NULL")
    links = {"attempt_id": "id", "instance_id": "id", "rank": "0", "folder": "label"}
    copy_orders(allocations, state=ALLOCATION_STATE, **links, **lease_of_order(ON_MACHINE))


def split_claims():
    claims = create(
        "claims",
        ["provider", "key"],
        *required(provider=TEXT, key=TEXT, instance_id=TEXT),
        references("claims", "instance_id", "instances"),
        indexed="instance_id",
    )
    query = "SELECT id, provider, claim FROM orders WHERE closed_at IS NULL AND claim IS NOT NULL"
    holders = {  # where two open orders share a claim, the live one comes last and keeps it
        (provider, key): order_id
        for order_id, provider, claim in op.get_bind().execute(sa.text(f"{query} ORDER BY live"))
        for key in claim.split("\n")
    }
    rows = [{"provider": p, "key": key, "instance_id": each} for (p, key), each in holders.items()]
    op.bulk_insert(claims, rows)


def split_charges():
    create(
        "charges",
        ["id"],
        sa.Column("id", BIG.with_variant(INT, "sqlite"), nullable=False),
        *required(instance_id=TEXT, attempt_id=TEXT, kind=TEXT, usd=BIG),
        *optional(FLOAT, "billed_from billed_until"),
        references("charges", "instance_id", "instances"),
        references("charges", "attempt_id", "attempts"),
        indexed="instance_id attempt_id",
    )
    for kind in ("rent", "disk", "traffic", "fees"):
        op.execute(f"""
            INSERT INTO charges (instance_id, attempt_id, kind, usd, billed_from, billed_until)
            SELECT id, id, '{kind}', {kind}_usd, held_from, held_until FROM orders
            WHERE closed_at IS NOT NULL AND {kind}_usd <> 0
        """)


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        op.execute("LOCK TABLE orders")  # so that no write of a running worker is left behind
    split_instances()
    split_attempts()
    split_allocations()
    split_claims()
    split_charges()
    create("budgets", ["scope", "key"], *required(scope=TEXT, key=TEXT, committed_usd=BIG))
    op.drop_table("orders")
    with op.batch_alter_table("quotas") as quotas:
        quotas.drop_column("spent_at")
