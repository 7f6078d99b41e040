"""Flower is only as right as the events that a worker's many threads send."""

from collections import Counter
from contextlib import suppress

from tests.operations.support import worker_pids
from tests.support.waiting import until


def test_every_task_is_reported_from_start_to_end(make_stack):
    stack = make_stack(production=True)
    app, heard, sent = stack.client._runtime.celery, Counter(), set()
    stack.worker()
    until(lambda: worker_pids(stack), what=stack.logs)

    def hear(event):
        heard[event["type"]] += event.get("uuid") in sent

    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, {"*": hear})
        with receiver.consumer_context(wakeup=False) as (events, _, _):

            def drain():
                app.send_task("gpusched.notify")  # a batch leaves when the worker's loop turns
                with suppress(TimeoutError):
                    while True:
                        events.drain_events(timeout=0.2)
                return heard["task-started"] == heard["task-succeeded"] == len(sent)

            drain()  # subscribes
            sent.update(
                app.send_task("gpusched.match_jobs", (), {"asked_at": 1}).id for _ in range(200)
            )
            until(drain, 30, lambda: f"{heard}{stack.logs()}")
