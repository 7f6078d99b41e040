"""The login to a private registry, from the secret that a job names."""

from gpusched.errors import InputError
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.spec import JobSpec


def read(spec: JobSpec) -> tuple[str, str] | None:
    """The user and the password, or None if the job names no login.

    Raises InputError, whose message never holds any part of the secret.
    """
    if spec.image_login is None:
        return None
    variable, secret = SECRET_PREFIX + spec.image_login, job_secrets().get(spec.image_login)
    if secret is None:
        raise InputError(f"image_login: {variable} is not set on the worker")
    user, _, password = secret.strip().partition(":")  # a password may hold more colons
    if not (user and password and user.isprintable()) or " " in user:
        raise InputError(f"image_login: {variable} must hold user:password")
    return user, password
