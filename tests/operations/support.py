from pathlib import Path

import requests

from gpusched.store import coordination
from tests.support.servers import is_listening
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


def after_gate(gate):
    """A command that runs until the file exists."""
    return f"while [ ! -e '{gate}' ]; do sleep 0.1; done"


def worker_pids(stack):
    runtime = stack.client._runtime
    with runtime.db.read() as session:
        return {worker.pid for worker in coordination.workers(session, runtime.now())}


def get(stack, port, path="/", **options):
    """Once the server is up."""
    until(lambda: is_listening(port), what=stack.logs)
    return requests.get(f"http://127.0.0.1:{port}{path}", timeout=60, **options)
