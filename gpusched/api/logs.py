"""The route of a job's log. A follower's request waits for more, without holding a thread."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from gpusched import protocol, results
from gpusched.api.errors import Json
from gpusched.api.gate import token_of
from gpusched.api.routing import Acting, Name, new_router
from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.services import logs, tokens

router = new_router()

WATCH_EVERY_S = 0.3


class Watcher:
    """One query at a time serves all the requests that wait."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: dict[asyncio.Event, tuple[str, logs.Position]] = {}
        self._task: asyncio.Task[None] | None = None

    async def has_moved(self, job_id: str, position: logs.Position, timeout_s: float) -> bool:
        self._waiting[moved := asyncio.Event()] = job_id, position
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(moved.wait(), timeout_s)
        finally:
            del self._waiting[moved]
        return moved.is_set()

    async def _watch(self) -> None:
        while self._waiting:
            await asyncio.sleep(WATCH_EVERY_S)
            waiting = dict(self._waiting)
            with suppress(ServiceError):
                job_ids = {job_id for job_id, _ in waiting.values()}
                found = await run_in_threadpool(logs.positions, self._runtime, job_ids)
                for moved, (job_id, position) in waiting.items():
                    if found[job_id] != position:
                        moved.set()


@router.get("/jobs/{id}/log", response_model=results.LogPiece)
async def log(
    runtime: Acting,
    request: Request,
    id: Name,
    cursor: Annotated[str, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,18}$")] = "0-0",
    follow: bool = False,
    wait_s: Annotated[float, Query(ge=0, le=protocol.LONGEST_LOG_WAIT_S)] = 20,
) -> Response:
    """Read the log from a cursor on. With `follow`, it is the last piece once the job has ended."""

    def read_again() -> results.LogPiece:
        actor = tokens.authenticate(runtime, token_of(request))  # it may just have been revoked
        return logs.piece(runtime.acting_as(actor), job_id, cursor, follow)[0]

    piece, job_id, position = await run_in_threadpool(logs.piece, runtime, id, cursor, follow)
    watcher: Watcher = request.app.state.log_watcher
    must_wait = wait_s and not (piece["base64"] or piece["is_last"])
    if must_wait and await watcher.has_moved(job_id, position, wait_s):
        piece = await run_in_threadpool(read_again)
    return Json(piece)
