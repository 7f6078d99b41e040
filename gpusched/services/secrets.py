"""Storing a user's own secrets, and finding out at submission whether a job's are there."""

import os
from collections.abc import Iterable

from gpusched import encryption, protocol, results
from gpusched.errors import InputError, NotFound
from gpusched.lifecycle.job_secrets import not_stored
from gpusched.periodic import heartbeat
from gpusched.runtime import Runtime
from gpusched.services.views import moment
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.spec import JobSpec, parse_job
from gpusched.store import events, users

MOST_SECRETS = 1000


def store(runtime: Runtime, name: str, given: protocol.SecretValue) -> results.Secrets:
    if parse_job({"command": ":", "secrets": [name]}).secrets != (name,) or len(name) > 200:
        raise InputError("name: give one name of up to 200 letters, digits and _")
    owner = runtime.actor.name
    with runtime.db.write() as session:
        hosts = {each.host for each in heartbeat.live_workers(runtime, session)} - {runtime.host}
        if hosts and runtime.settings.encryption_key is None:
            raise InputError(
                f"the worker on {min(hosts)} could not read the secret; an admin must give every"
                " process the same GPUSCHED_ENCRYPTION_KEY"
            )
        if len({name, *(each.name for each in users.secrets(session, owner))}) > MOST_SECRETS:
            raise InputError(f"name: you have {MOST_SECRETS:,} secrets; remove one first")
        ciphertext = encryption.encrypt(runtime.settings, owner, name, given.value)
        users.set_secret(session, owner, name, ciphertext, runtime.now())
        events.record(session, runtime.now(), "secret", runtime.actor.signed(f"{name} was set"))
    return list_all(runtime)


def remove(runtime: Runtime, name: str) -> results.Secrets:
    with runtime.db.write() as session:
        found = [each for each in users.secrets(session, runtime.actor.name) if each.name == name]
        if not found:
            raise NotFound(f"you have no secret {name!r}; `gpusched secrets list` lists them")
        session.delete(found[0])
        events.record(session, runtime.now(), "secret", runtime.actor.signed(f"{name} was removed"))
    return list_all(runtime)


def list_all(runtime: Runtime) -> results.Secrets:
    """Names only. No service returns a value."""
    actor = runtime.actor
    with runtime.db.read() as session:
        own = {each.name: each.updated_at for each in users.secrets(session, actor.name)}
        workers = heartbeat.live_workers(runtime, session)
    known = {*job_secrets(), *(name for each in workers for name in each.secrets or ())}
    names = {*own, *(name for name in known if actor.may_use("secrets", name))}
    return {
        "secrets": [
            {"name": name, "shared": name not in own, "updated_at": moment(own.get(name))}
            for name in sorted(names)
        ]
    }


def require_secrets(runtime: Runtime, specs: Iterable[JobSpec]) -> None:
    """For a job that is to run now. One that is only queued gets a warning instead."""
    for spec in specs:
        if missing := missing_secrets(runtime, spec):
            raise InputError(missing[0])


def missing_secrets(runtime: Runtime, spec: JobSpec) -> list[str]:
    """One message with its remedy for each. Empty where the workers' variables are not known."""
    fields = dict.fromkeys(spec.secrets, "secrets")
    if spec.image_login:
        fields[spec.image_login] = "image_login"
    if not fields:
        return []
    with runtime.db.read() as session:
        workers = heartbeat.live_workers(runtime, session)
        own = {each.name for each in users.secrets(session, runtime.actor.name)}
    messages = []
    for name, field in fields.items():
        if name in own:
            continue
        is_shared = runtime.actor.may_use("secrets", name)
        if is_shared and not workers and runtime.settings.broker_url:
            continue
        variable = SECRET_PREFIX + name
        value = f'"${name}"' if name in os.environ else "..."
        remedy = f"run `export {variable}={value}`, or put it in .env"
        # One that has it is enough, since the others may serve only their own hosts.
        lack_it = all(w.secrets is not None and name not in w.secrets for w in workers)
        is_missing = lack_it if workers else name not in job_secrets()
        if not is_shared or (is_missing and runtime.actor.is_user):
            messages.append(f"{field}: {not_stored(runtime.actor, name)}")
        elif is_missing and workers:
            worker = f"the worker on {workers[0].host} (process {workers[0].pid})"
            remedy = "restart it" if name in job_secrets() else f"{remedy}, and restart it"
            messages.append(f"{field}: {worker} has no {variable}; {remedy}")
        elif is_missing:
            messages.append(f"{field}: {variable} is not set; {remedy}")
    return messages
