"""The routes of jobs and their files."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from gpusched import protocol, results
from gpusched.api.routing import Acting, Name, new_router
from gpusched.artifacts import tar_stream
from gpusched.services import ids, jobs, outputs, retries, submit_remote, sweeps
from gpusched.spec.fields import Text

router = new_router()

Count = Annotated[int, Query(ge=0, le=10**9)]
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.post("/jobs")
def add_job(
    runtime: Acting,
    request: protocol.AddJob,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> results.Added:
    """Queue a job, a sweep or a pipeline. A 409 lists the blobs to upload first."""
    return submit_remote.add(runtime, request, idempotency_key)


@router.get("/jobs")
def status(
    runtime: Acting,
    id: Annotated[list[str], Query(max_length=1000)] = [],  # noqa: B006  (FastAPI copies it)
    status: Annotated[list[str], Query()] = [],  # noqa: B006
    limit: Count = 1000,
    offset: Count = 0,
    everything: bool = False,
) -> results.Status:
    """List the newest jobs."""
    return jobs.status(runtime, id, status, None if everything else limit, offset)


@router.get("/names")
def recent_names(runtime: Acting) -> list[str]:
    """List recent names and ids, for a shell's completion."""
    return ids.recent_names(runtime)


@router.get("/tasks/{task_id}")
def task(runtime: Acting, task_id: Name) -> results.Task:
    """Count the jobs under exactly this id, which need not exist yet."""
    return ids.task(runtime, task_id.encode(errors="replace").decode())


@router.get("/jobs/{id}")
def show(runtime: Acting, id: Name) -> results.Details:
    """Describe a job or a group. Here and below, a name or the start of an id works too."""
    return jobs.show(runtime, id)


@router.get("/jobs/{id}/counts")
def counts(runtime: Acting, id: Name) -> results.Target:
    """Give the full id, and count the jobs by status."""
    return jobs.target(runtime, id)


@router.get("/jobs/{id}/results")
def sweep_results(runtime: Acting, id: Name) -> results.Results:
    """List a group's parameters, metrics and costs, best first."""
    return sweeps.results(runtime, id)


@router.get("/jobs/{id}/curves")
def curves(runtime: Acting, id: Name, name: Text | None = None) -> results.Curves:
    """Give the points of all the metrics, or of one."""
    return sweeps.all_curves(runtime, id, name)


@router.post("/jobs/{id}/cancel")
def cancel(runtime: Acting, id: Name, force: bool = False) -> results.Cancelled:
    """Cancel a job or a group."""
    return jobs.cancel(runtime, id, force=force)


@router.get("/jobs/{id}/sources")
def sources(runtime: Acting, id: Name, update: bool = False) -> results.JobSources:
    """Tell where your jobs that can be retried came from, and which files they have."""
    return retries.sources(runtime, id, update)


@router.post("/jobs/{id}/retry")
def retry(runtime: Acting, id: Name, request: protocol.Retry | None = None) -> results.Retried:
    """Queue the failed and cancelled jobs again."""
    return retries.retry(runtime, id, request or protocol.Retry(), is_local=False)


@router.delete("/jobs/{id}")
def remove(runtime: Acting, id: Name) -> results.Removed:
    """Remove a job or a group, and delete its files."""
    return jobs.remove(runtime, id)


@router.get("/jobs/{id}/fetch-plan")
def fetch_plan(runtime: Acting, id: Name, checkpoint: bool = False) -> results.FetchPlan:
    """List the jobs that may have files, each with the folder that they belong in."""
    return outputs.plan(runtime, id, checkpoint=checkpoint)


@router.get(
    "/jobs/{id}/files",
    response_class=Response,
    responses={200: {"content": {"application/x-tar": {}}}},
)
def files(runtime: Acting, id: Name, checkpoint: bool = False) -> Response:
    """Download one job's outputs, or its checkpoint, as a tar archive."""
    stack = ExitStack()
    size, contents = stack.enter_context(outputs.opened(runtime, id, checkpoint=checkpoint))

    def archive() -> Iterator[bytes]:
        with stack:
            yield from tar_stream.write(contents)

    return StreamingResponse(
        archive(), 200, {protocol.BYTES_HEADER: str(size)}, "application/x-tar"
    )


@router.get("/blobs/{blob}/parts/{sha256}")
def part_status(
    runtime: Acting,
    blob: protocol.BlobName,
    sha256: protocol.Digest,
    size: Annotated[int, Query(ge=1, le=protocol.MOST_PART_BYTES)],
) -> results.PartStatus:
    """Tell whether a part of a blob has arrived, and otherwise where it may be sent."""
    return submit_remote.part_status(runtime, blob, sha256, size)


@router.put("/blobs/{blob}/parts/{sha256}", openapi_extra={"requestBody": {"content": _BYTES}})
async def upload_part(
    runtime: Acting, blob: protocol.BlobName, sha256: protocol.Digest, request: Request
) -> None:
    """Send a part through the server."""
    await run_in_threadpool(submit_remote.store_part, runtime, blob, sha256, await request.body())


@router.put("/blobs/{blob}")
def join_parts(runtime: Acting, blob: protocol.BlobName, request: protocol.Blob) -> None:
    """Make a blob from its parts, in this order."""
    submit_remote.join_parts(runtime, blob, request)
