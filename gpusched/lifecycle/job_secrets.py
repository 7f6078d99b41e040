"""The values of the secrets that a job names. Nothing else decides who gets which."""

from collections.abc import Collection
from contextlib import suppress

from gpusched import encryption
from gpusched.actor import Actor
from gpusched.errors import InputError
from gpusched.runtime import Runtime
from gpusched.settings import SECRET_PREFIX, job_secrets
from gpusched.store import users


def read(runtime: Runtime, owner: str, names: Collection[str]) -> dict[str, str]:
    """The owner's own secret, or else the worker's if the owner may have it.

    Raises InputError for one that is missing.
    """
    if not names:
        return {}
    with runtime.db.read() as session:
        actor = users.as_actor(session, owner)
        own = {each.name: each.ciphertext for each in users.secrets(session, owner)}
    found, of_worker = {}, job_secrets()
    for name in names:
        if name in own:
            found[name] = encryption.decrypt(runtime.settings, owner, name, own[name])
        elif not actor.may_use("secrets", name):
            raise InputError(not_stored(actor, name))
        elif name in of_worker:
            found[name] = of_worker[name]
        else:
            raise InputError(f"{SECRET_PREFIX}{name} is not set on the worker")
    return found


def not_stored(actor: Actor, name: str) -> str:
    return f"{actor.name} has no secret {name}; store it with `gpusched secrets set {name}`"


def to_mask(runtime: Runtime, owner: str, names: Collection[str]) -> list[str]:
    """Every value that a running job may have under these names.

    Never one that the owner may not have, since masking would tell them which guesses are right.
    """
    with runtime.db.read() as session:
        actor = users.as_actor(session, owner)
        own = [each for each in users.secrets(session, owner) if each.name in names]
        stored = [(each.name, each.ciphertext) for each in own]
    shared = [name for name in names if actor.may_use("secrets", name)]
    values = [value for name, value in job_secrets().items() if name in shared]
    for name, ciphertext in stored:
        with suppress(InputError):  # a log is not held up by a worker that lacks the key
            values.append(encryption.decrypt(runtime.settings, owner, name, ciphertext))
    return values
