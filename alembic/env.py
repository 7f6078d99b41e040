from alembic import context

from gpusched.settings import load_settings
from gpusched.store.database import Database
from gpusched.store.models import Base, MicroDollars


def render_item(kind, item, autogen_context):
    """Keep revisions free of imports from the package, which changes while they must not."""
    return "sa.BigInteger()" if kind == "type" and isinstance(item, MicroDollars) else False


def run(connection):
    context.configure(
        connection=connection,
        target_metadata=Base.metadata,
        render_as_batch=True,
        render_item=render_item,
    )
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    with Database(load_settings().database).engine.begin() as opened:
        run(opened)
