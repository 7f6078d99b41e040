"""The parameters, metrics and curves of a job or a group."""

from collections.abc import Sequence

from gpusched.lifecycle import standings
from gpusched.results import Curve, Curves, Results
from gpusched.runtime import Runtime
from gpusched.services import views
from gpusched.services.ids import resolve
from gpusched.store import Session, curves, jobs

_IDS_A_QUERY = 5000


def results(runtime: Runtime, id: str) -> Results:
    with runtime.db.read() as session:
        target = resolve(session, id, runtime.actor)
        members, values = jobs.members(session, [target]), curves.last_values(session, [target])
        best, ranked = standings.best_first(members, values)
        summaries = views.summaries(runtime, session, ranked)
    return {
        "goal": standings.goal_of(members),
        "best": best.id if best else None,
        "jobs": [
            {
                "id": job.id,
                "name": job.name,
                "status": job.status,
                "stopped_early": job.stopped_early,
                "params": job.origin.get("params", {}),
                "metrics": values[job.id],
                "cost_usd": summary["cost_usd"],
            }
            for job, summary in zip(ranked, summaries, strict=True)
        ],
    }


def all_curves(runtime: Runtime, id: str, name: str | None = None) -> Curves:
    with runtime.db.read() as session:
        reporting = list(curves.last_values(session, [resolve(session, id, runtime.actor)]))
        return {"curves": _curves(session, reporting, name)}


def curves_of(runtime: Runtime, job_ids: Sequence[str], name: str | None = None) -> list[Curve]:
    """In the order of the ids."""
    with runtime.db.read() as session:
        return _curves(session, job_ids, name)


def _curves(session: Session, job_ids: Sequence[str], name: str | None) -> list[Curve]:
    found: list[Curve] = [
        {
            "job_id": curve.job_id,
            "name": curve.name,
            "axis": curve.axis,
            "points": [(step, value) for step, value, _ in curve.points],
        }
        for start in range(0, len(job_ids), _IDS_A_QUERY)
        for curve in curves.of_jobs(session, job_ids[start : start + _IDS_A_QUERY], name)
    ]
    places = {job_id: place for place, job_id in enumerate(job_ids)}
    return sorted(found, key=lambda curve: places[curve["job_id"]])
