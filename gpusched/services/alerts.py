"""Adding, listing and removing price alerts."""

import secrets

from gpusched import results
from gpusched.errors import InputError
from gpusched.runtime import Runtime
from gpusched.services import submit
from gpusched.services.views import usd
from gpusched.spec import parse_job
from gpusched.store import prices
from gpusched.store.models import Alert


def add(runtime: Runtime, gpu: str, max_price: object, gpu_count: int, kind: str) -> results.Alert:
    fields = {"gpu": [gpu], "max_price": max_price, "gpu_count": gpu_count, "kind": kind}
    spec = parse_job({"command": ":", **fields})
    if len(spec.gpu) != 1 or spec.max_price is None:
        raise InputError("an alert needs one gpu and a max_price")
    submit.check(runtime, spec)
    alert = Alert(id=secrets.token_hex(4), gpu=spec.gpu[0], gpu_count=spec.gpu_count)
    alert.kind, alert.max_price, alert.below = spec.kind, spec.max_price, False
    alert.created_at = runtime.now()
    with runtime.db.write() as session:
        session.add(alert)
    return _view(alert)


def list_all(runtime: Runtime) -> results.Alerts:
    with runtime.db.read() as session:
        return {"alerts": [_view(alert) for alert in prices.alerts(session)]}


def remove(runtime: Runtime, id: str) -> results.Removed:
    with runtime.db.write() as session:
        found = [alert for alert in prices.alerts(session) if id and alert.id.startswith(id)]
        if len(found) != 1:
            raise InputError(f"{id!r} matches {len(found)} alerts; see `gpusched alert list`")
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
