"""What the parts share: an installation with the product's default timers, and figures."""

import re
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import text

from gpusched.sandbox import Sandbox
from tests.support.servers import Postgres, Redis
from tests.support.stack import QUICK, Stack
from tests.support.waiting import until

ROOT = Path(__file__).resolve().parents[2]
RENTAL = {"gpu": "RTX 4090", "max_price": "0.50"}


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str | None = None
    met: bool = True

    def __str__(self):
        verdict = f"  [{'met' if self.met else 'MISSED'}: {self.target}]" if self.target else ""
        return f"{self.name}: {self.value}{verdict}"


def under(name, value, limit, unit):
    return Figure(name, f"{value:.3g} {unit}", f"under {limit:g} {unit}", value < limit)


def exactly(name, value, wanted):
    return Figure(name, str(value), str(wanted), value == wanted)


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def megabytes(process):
    return process.memory_info().rss / 1e6


def cpu_s(process):
    """With that of the children that it has waited for."""
    return sum(process.cpu_times()[:4])


class Rig:
    def __init__(self, stack, sandbox, redis):
        self.stack, self.sandbox, self.redis = stack, sandbox, redis
        self.market = sandbox.market("runpod")
        self.market.set_balance(10**7)
        self.client, self.runtime = stack.client, stack.client._runtime
        self.simulated = stack.folder / "simulated"
        self.simulated.mkdir()

    def start(self, workers=1, *, simulated=False):
        """Beat and the workers, once each has announced itself."""
        entry = (sys.executable, "-m", "benchmarks.scale.simulated", self.simulated)
        started = [
            self.stack.spawn(*entry, cwd=ROOT) if simulated else self.stack.worker()
            for _ in range(workers)
        ]
        self.stack.beat()
        self.wait("SELECT count(*) FROM workers", workers)
        return started

    def sweep(self, command, jobs, **fields):
        sweep = {"seed": list(range(jobs))}
        return self.client.add(command=f"{command} # {{seed}}", sweep=sweep, **RENTAL | fields)

    def rows(self, sql, **values):
        with self.runtime.db.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as db:
            result = db.execute(text(sql), values)
            return result.all() if result.returns_rows else []

    def one(self, sql, **values):
        return self.rows(sql, **values)[0][0]

    def steps(self):
        tables = ("instances", "allocations")
        return sum(int(self.one(f"SELECT sum(token) FROM {table}")) for table in tables)

    def wait(self, sql, least, timeout=300):
        def reached():
            time.sleep(0.2)  # asking often would load what is being measured
            return self.one(sql) >= least

        until(reached, timeout, lambda: f"{least} from {sql}\n{self.stack.logs()}")

    def complaints(self):
        logs = "".join(process.log.read_text() for process in self.stack.processes)
        return re.findall(r"(?:WARNING|ERROR) (?!.*superuser).*", logs)


@contextmanager
def installation(**settings):
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="scale-")))
        postgres = exits.enter_context(Postgres(durable=True))
        redis = exits.enter_context(Redis())
        sandbox = exits.enter_context(Sandbox(folder, markets=["runpod"]))
        urls = {"database_url": postgres.new_database(), "broker_url": redis.url}
        stack = Stack(folder, sandbox.env(), **dict.fromkeys(QUICK) | urls | settings)
        yield Rig(exits.enter_context(stack), sandbox, redis)
