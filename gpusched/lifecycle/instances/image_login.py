"""The login to a private registry, from the secret that a job names."""

from gpusched.actor import DEFAULT_OWNER
from gpusched.errors import InputError
from gpusched.lifecycle import job_secrets
from gpusched.runtime import Runtime
from gpusched.settings import SECRET_PREFIX
from gpusched.spec import JobSpec


def read(runtime: Runtime, owner: str, spec: JobSpec) -> tuple[str, str] | None:
    """The user and the password, or None if the job names no login.

    Raises InputError, whose message never holds any part of the secret.
    """
    if (name := spec.image_login) is None:
        return None
    try:
        secret = job_secrets.read(runtime, owner, [name])[name]
    except InputError as error:
        raise InputError(f"image_login: {error}") from None
    user, _, password = secret.strip().partition(":")  # a password may hold more colons
    if not (user and password and user.isprintable()) or " " in user:
        variable = SECRET_PREFIX * (owner == DEFAULT_OWNER) + name
        raise InputError(f"image_login: {variable} must hold user:password")
    return user, password
