"""Puts jobs back in the queue, and ends them. Every change needs the queue's lock."""

from gpusched.store import Session, events, jobs
from gpusched.store.models import Job
from gpusched.store.states import JobStatus


def base_shape(job: Job) -> str:
    """The shape that the job was queued with."""
    return job.shape.partition(":")[0]


def requeue(session: Session, job: Job, why: str, now: float) -> None:
    job.status, job.reason, job.finished_at = JobStatus.PENDING, None, None
    # What it has spent and done now sets it apart from the jobs that it was queued with.
    job.shape = f"{base_shape(job)}:{job.id}"
    events.record(session, now, "requeued", f"waiting again: {why}", job.id)


def finish(session: Session, job: Job, status: JobStatus, reason: str, now: float) -> None:
    """End a job, and with a failure every job that waits for it."""
    ending = [(job, status, reason)]
    while ending:
        job, status, reason = ending.pop()
        if job.status in jobs.ENDED:
            continue
        job.status, job.reason, job.finished_at = status, reason, now
        events.record(session, now, str(status), reason, job.id)
        for child in jobs.waiting_children(session, job.id):
            if status == JobStatus.COMPLETED:
                child.unfinished_parents -= 1
            else:
                ending.append((child, JobStatus.FAILED, parent_ended(job)))


def parent_ended(parent: Job) -> str:
    ended = "was cancelled" if parent.status == JobStatus.CANCELLED else "failed"
    return f"not run, since {parent.id} ({parent.name}) {ended}"
