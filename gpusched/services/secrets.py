"""Finds out at submission whether the workers have the secrets that a job names."""

import os

from gpusched.periodic import heartbeat
from gpusched.runtime import Runtime
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.spec import JobSpec


def missing_secrets(runtime: Runtime, spec: JobSpec) -> list[str]:
    """One message with its remedy for each. Empty where the workers' variables are not known."""
    fields = dict.fromkeys(spec.secrets, "secrets")
    if spec.image_login:
        fields[spec.image_login] = "image_login"
    if not fields:
        return []
    with runtime.db.read() as session:
        workers = heartbeat.live_workers(runtime, session)
    if not workers and runtime.settings.broker_url:
        return []
    messages = []
    for name, field in fields.items():
        variable = SECRET_PREFIX + name
        value = f'"${name}"' if name in os.environ else "..."
        remedy = f"run `export {variable}={value}`, or put it in .env"
        # One that has it is enough, since the others may serve only their own hosts.
        if workers and all(w.secrets is not None and name not in w.secrets for w in workers):
            worker = f"the worker on {workers[0].host} (process {workers[0].pid})"
            remedy = "restart it" if name in job_secrets() else f"{remedy}, and restart it"
            messages.append(f"{field}: {worker} has no {variable}; {remedy}")
        elif not workers and name not in job_secrets():
            messages.append(f"{field}: {variable} is not set; {remedy}")
    return messages
