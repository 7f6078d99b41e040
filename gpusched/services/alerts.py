"""Adding, listing and removing price alerts."""

import secrets

from gpusched import protocol, results
from gpusched.errors import InputError, NotFound
from gpusched.runtime import Runtime
from gpusched.services import submit
from gpusched.services.views import usd
from gpusched.spec import parse_job
from gpusched.store import Session, prices
from gpusched.store.models import Alert


def add(runtime: Runtime, request: protocol.AddAlert) -> results.Alert:
    spec = parse_job({"command": ":", **dict(request), "gpu": [request.gpu]})
    if len(spec.gpu) != 1 or spec.max_price is None:
        raise InputError("an alert needs one gpu and a max_price")
    submit.check(runtime, spec)
    alert = Alert(id=secrets.token_hex(4), gpu=spec.gpu[0], gpu_count=spec.gpu_count)
    alert.kind, alert.max_price, alert.below = spec.kind, spec.max_price, False
    alert.created_at, alert.owner = runtime.now(), runtime.actor.name
    with runtime.db.write() as session:
        session.add(alert)
    return _view(alert)


def visible(runtime: Runtime, session: Session) -> list[Alert]:
    return [each for each in prices.alerts(session) if runtime.actor.scope in (None, each.owner)]


def list_all(runtime: Runtime) -> results.Alerts:
    with runtime.db.read() as session:
        return {"alerts": [_view(alert) for alert in visible(runtime, session)]}


def remove(runtime: Runtime, id: str) -> results.Removed:
    with runtime.db.write() as session:
        found = [alert for alert in visible(runtime, session) if id and alert.id.startswith(id)]
        if len(found) != 1:
            raise (InputError if found else NotFound)(
                f"{id!r} matches {len(found)} alerts; see `gpusched alert list`"
            )
        session.delete(found[0])
    return {"removed": [found[0].id]}


def _view(alert: Alert) -> results.Alert:
    return {
        "id": alert.id,
        "gpu": alert.gpu,
        "gpu_count": alert.gpu_count,
        "kind": alert.kind,
        "max_price": usd(alert.max_price),
        "met": alert.below,
    }
