"""What Flower shows of our tasks."""

import os
from collections import defaultdict, deque
from typing import Any

from gpusched.store.states import Step
from workers.tasks import HIDDEN

DEFAULTS = {
    "FLOWER_LOGGING": "none",  # leaves ours in place
    # kwargs has the job's id, and result has a step's outcome.
    "FLOWER_TASKS_COLUMNS": "name,state,kwargs,result,received,runtime,worker",
    "FLOWER_MAX_TASKS": "20000",
    "FLOWER_PURGE_OFFLINE_WORKERS": "300",  # a restarted worker has a new name
}
PERIODIC_RUNS_KEPT = 5  # of each task; those that failed stay too
_OF_JOBS = {f"gpusched.{name}" for name in (*Step, "launch")}


def prepare_flower() -> None:
    from flower.events import EventsState

    record = EventsState.event
    recent: dict[str, deque[str]] = defaultdict(deque)

    def record_selectively(state: Any, event: dict[str, Any]) -> None:
        if event.get("name") == "gpusched.launch":  # a producer's own event has the job's fields
            event |= {"args": HIDDEN, "kwargs": HIDDEN}
        record(state, event)
        task = state.tasks.get(event.get("uuid"))
        if event["type"] == "task-succeeded" and task and task.name and task.name not in _OF_JOBS:
            runs = recent[task.name + " of a market" * ("provider" in (task.kwargs or ""))]
            runs.append(task.uuid)
            if len(runs) > PERIODIC_RUNS_KEPT:
                state.tasks.pop(runs.popleft(), None)

    EventsState.event = record_selectively
    os.environ.update(DEFAULTS | dict(os.environ))
