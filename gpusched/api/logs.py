"""The routes of a job's log. A follower's request waits for more without holding a thread."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, NamedTuple

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from gpusched import protocol, results
from gpusched.actor import Actor
from gpusched.api.gate import token_of
from gpusched.api.routing import Acting, Name, Node, new_router
from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.services import logs, tokens

router = new_router()

WATCH_EVERY_S = 0.3
Cursor = Annotated[str, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,18}$")]


class Follower(NamedTuple):
    token: str
    actor: Actor
    job_id: str
    position: logs.Position


class Watcher:
    """Checks the logs and the tokens of all who wait, with one query for each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: dict[asyncio.Future[logs.Position | None], Follower] = {}
        self._task: asyncio.Task[None] | None = None

    async def next_position(self, follower: Follower, until: float) -> logs.Position | None:
        """None at that time on the loop's clock, or once the follower's rights have changed."""
        moved = asyncio.Future[logs.Position | None]()
        self._waiting[moved] = follower
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout_at(until):
                return await moved
        except TimeoutError:
            return None
        finally:
            del self._waiting[moved]

    async def _watch(self) -> None:
        while self._waiting:
            waiting = dict(self._waiting)
            with suppress(ServiceError):
                found, actors = await run_in_threadpool(self._read, list(waiting.values()))
                for moved, (token, actor, job_id, position) in waiting.items():
                    is_allowed, latest = actors.get(token) == actor, found[position.node][job_id]
                    if not moved.done() and (not is_allowed or latest != position):
                        moved.set_result(latest if is_allowed else None)
            await asyncio.sleep(WATCH_EVERY_S)

    def _read(
        self, followers: list[Follower]
    ) -> tuple[dict[int, dict[str, logs.Position]], dict[str, Actor]]:
        """The positions are by node and job."""
        found = {}
        for node in {each.position.node for each in followers}:
            job_ids = {each.job_id for each in followers if each.position.node == node}
            found[node] = logs.positions(self._runtime, job_ids, node)
            logs.request_fast_polling(self._runtime, found[node])
        return found, tokens.actors(self._runtime, {each.token for each in followers})


@router.get("/jobs/{id}/log")
def log(
    runtime: Acting, id: Name, cursor: Cursor = "0-0", live: bool = False, node: Node = 0
) -> results.LogPiece:
    """Read a piece of the log from a cursor on. `live` has its machine polled more often."""
    return logs.piece(runtime, *logs.locate(runtime, id, node, follow=live), cursor)


@router.get(
    "/jobs/{id}/log/stream",
    response_class=Response,
    responses={200: {"content": {"application/x-ndjson": {}}}},
)
async def follow_log(
    runtime: Acting,
    request: Request,
    id: Name,
    cursor: Cursor = "0-0",
    seconds: Annotated[float, Query(ge=0, le=protocol.LONGEST_LOG_WAIT_S)] = 0,
    node: Node = 0,
) -> Response:
    """Give such pieces as they come, one on each line, for so long or until the job has ended."""
    job_id, first = await run_in_threadpool(logs.locate, runtime, id, node, follow=True)
    watcher: Watcher = request.app.state.log_watcher
    loop = asyncio.get_running_loop()

    async def lines(position: logs.Position | None, cursor: str) -> AsyncIterator[str]:
        until = loop.time() + seconds
        while position:
            piece = await run_in_threadpool(logs.piece, runtime, job_id, position, cursor)
            yield json.dumps(piece) + "\n"
            if piece["has_ended"] or piece["has_more"]:  # for more, the token is checked anew
                return
            follower = Follower(token_of(request), runtime.actor, job_id, position)
            cursor, position = piece["cursor"], await watcher.next_position(follower, until)

    return StreamingResponse(lines(first, cursor), media_type="application/x-ndjson")
