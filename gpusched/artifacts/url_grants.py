"""Which URLs the installation reads or writes on a user's behalf."""

from urllib.parse import unquote

from gpusched.actor import Actor
from gpusched.artifacts.store import OWN_FOLDERS


def allows(actor: Actor, storage_url: str, url: str) -> bool:
    """A member is kept below their granted URLs, and out of the artifact store's own folders."""
    if actor.is_admin:
        return True
    path = _normal(url)
    steps = unquote(path).partition("://")[2].replace("\\", "/").removesuffix("/").split("/")
    if {"", ".", ".."} & set(steps):
        return False
    for own in (f"{_normal(storage_url)}{name}/" for name in OWN_FOLDERS):
        if path.startswith(own) or own.startswith(path):
            return False
    return any(path.startswith(_normal(each)) for each in actor.grants.get("urls", ()))


def _normal(url: str) -> str:
    """With one spelling for each scheme, and a slash at the end."""
    scheme, separator, rest = url.partition("://")
    scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme, scheme)
    return scheme + separator + (rest.removesuffix("/") + "/" if rest else "")
