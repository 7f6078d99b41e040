"""`doctor`: checks the database, broker, artifact store, tools and providers. Rents nothing."""

import secrets
import shutil
from collections.abc import Callable
from functools import partial

from gpusched.artifacts.bucket import Bucket, without_credentials
from gpusched.errors import GpuschedError, ServiceError
from gpusched.periodic import heartbeat
from gpusched.providers import registry
from gpusched.providers.base import ProviderError
from gpusched.remote.agent import http
from gpusched.results import Check, Checks
from gpusched.runtime import Runtime
from gpusched.scheduler import disk_space
from gpusched.services.provider_calls import in_parallel, retry_rate_limited
from gpusched.settings import MARKETS


def doctor(runtime: Runtime) -> Checks:
    settings = runtime.settings
    checks: dict[str, Callable[[], str]] = {
        "database": partial(_database, runtime),
        "broker": partial(_broker, runtime),
        "artifact store": partial(_artifacts, runtime),
        **{tool: partial(_tool, tool) for tool in ("ssh", "sh", "tar")},
    }
    local = ["local"] if settings.local_gpus else []
    for name in (*runtime.markets_in_use(), *local, *runtime.pools_in_use()):
        checks[name] = partial(_provider, runtime, name)
    if settings.notify_urls:
        checks["notifications"] = partial(_notify_urls, runtime)

    def run(name: str) -> Check:
        try:
            return {"name": name, "result": "ok", "detail": checks[name]()}
        except (GpuschedError, ProviderError) as error:
            return {"name": name, "result": "failed", "detail": str(error)}

    # The first check may create the database, which the others use.
    results = [run("database"), *in_parallel(list(checks)[1:], run)]
    results += [
        {"name": m, "result": "skipped", "detail": f"{registry.credential_name(m)} is not set"}
        for m in MARKETS
        if settings.uses(m) and m not in checks
    ]
    return {"ok": all(each["result"] != "failed" for each in results), "checks": results}


def _database(runtime: Runtime) -> str:
    runtime.require_schema()
    with runtime.db.read() as session:
        workers = (
            "workers are up" if heartbeat.workers_are_up(runtime, session) else "no worker is up"
        )
    where = f"sqlite in {runtime.db.file}" if runtime.db.file else "postgresql"
    return f"{where}, schema is current; {workers}"


def _broker(runtime: Runtime) -> str:
    from kombu.exceptions import OperationalError

    try:
        with runtime.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            return str(connection.transport.driver_type)
    except OperationalError as error:
        raise ServiceError(f"the broker is not available: {error}") from None


def _artifacts(runtime: Runtime) -> str:
    if full := disk_space.full_disk(runtime):
        raise ServiceError(full)
    runtime.artifacts.check()
    works = f"{without_credentials(runtime.settings.storage)} can be written and read"
    if not runtime.artifacts.bucket.can_sign:
        return f"{works}; transfers go through the workers, since it has no safe signed URLs"
    _signed_urls(runtime.artifacts.bucket)
    return f"{works}; machines transfer directly, by signed URLs"


def _signed_urls(bucket: Bucket) -> None:
    """What a machine and then a worker do with an upload."""
    prefix, content = f"check-{secrets.token_hex(8)}", secrets.token_bytes(16)
    (put,), (get,) = (
        bucket.sign("PUT", [f"{prefix}/a"], 60),
        bucket.sign("GET", [f"{prefix}/b"], 60),
    )
    try:
        http.put(put, [content], len(content))
        bucket.copy(f"{prefix}/b", [(f"{prefix}/a", len(content))])
        with http.get(get, 0, len(content)) as response, http.failing_as_a_request():
            if response.read() != content:
                raise ServiceError("a signed URL gave back other bytes than were uploaded")
    except http.RequestFailed as error:
        advice = "check this computer's clock and the bucket's region"
        raise ServiceError(f"the store refused a signed URL ({error}); {advice}") from None
    finally:
        bucket.delete_all(prefix)


def _tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise ServiceError(f"{name} is not on PATH; install it")


def _provider(runtime: Runtime, name: str) -> str:
    provider = runtime.provider(name)
    machines, scan = (
        retry_rate_limited(provider.machines),
        retry_rate_limited(partial(provider.offers, [])),
    )
    facts = [
        f"{len(scan.offers)} {'offers' if provider.capabilities.rents else 'slots'}",
        *scan.notes,
    ]
    if provider.capabilities.rents:
        facts.append(f"{len(machines)} machines in the account")
        if (balance := retry_rate_limited(provider.balance)) is not None:
            if balance <= 0:
                raise ServiceError("the key works, but the balance is empty; add funds")
            facts.append(f"balance ${balance:.2f}")
    return "; ".join([*facts, *retry_rate_limited(provider.check)])


def _notify_urls(runtime: Runtime) -> str:
    import apprise

    for number, url in enumerate(runtime.settings.notify_urls, 1):
        if not apprise.Apprise().add(url):
            raise ServiceError(f"entry {number} of GPUSCHED_NOTIFY_URLS is not an Apprise URL")
    return "every URL is valid; nothing was sent"
