"""Tokens and dashboard sessions. Only their hashes are stored, and each use looks them up."""

import hashlib
import secrets
from collections.abc import Collection
from typing import Any

from gpusched import results
from gpusched.actor import Actor
from gpusched.errors import NotSignedIn
from gpusched.runtime import Runtime
from gpusched.services.views import moment
from gpusched.store import Session, events, users
from gpusched.store.models import Token

SESSION_S = 7 * 86400


def _digest(token: str) -> str:
    """A plain hash is enough for 256 random bits."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _state(token: Any, now: float) -> str:
    if token.revoked_at is not None:
        return "revoked"
    return "expired" if token.expires_at is not None and token.expires_at <= now else "valid"


def create(
    runtime: Runtime,
    session: Session,
    name: str,
    lifetime_s: float | None,
    parent_id: str | None = None,
) -> results.NewToken:
    text, now = f"gps_{secrets.token_urlsafe(32)}", runtime.now()
    token = Token(id=secrets.token_hex(6), user_name=name, digest=_digest(text), created_at=now)
    token.expires_at, token.parent_id = None if lifetime_s is None else now + lifetime_s, parent_id
    session.add(token)
    return {
        "name": name,
        "token": text,
        "token_id": token.id,
        "expires_at": moment(token.expires_at),
    }


def listed(runtime: Runtime, session: Session, name: str) -> results.Tokens:
    return {
        "tokens": [
            {
                "id": token.id,
                "state": _state(token, runtime.now()),
                "created_at": moment(token.created_at),
                "expires_at": moment(token.expires_at),
            }
            for token in users.tokens(session, name)
        ]
    }


def _valid(runtime: Runtime, session: Session, text: str, *, is_session: bool) -> Any:
    found = users.token_with_user(session, _digest(text))
    if found is None or (found.parent_id is not None) != is_session:
        if not users.any_ever(session):
            raise NotSignedIn(
                "the server has no users; run `gpusched users add NAME --admin` there"
            )
        problem = "this token is not known" if text else "no token was given"
        raise NotSignedIn(f"{problem}; get one from an admin, and sign in with it")
    if (state := _state(found, runtime.now())) != "valid":
        raise NotSignedIn(f"this token is {state}; ask an admin for a new one")
    return found


def authenticate(runtime: Runtime, text: str, *, is_session: bool = False) -> Actor:
    """Raises NotSignedIn."""
    with runtime.db.read() as session:
        found = _valid(runtime, session, text, is_session=is_session)
    return Actor(found.name, found.is_admin, found.grants)


def actors(runtime: Runtime, texts: Collection[str]) -> dict[str, Actor]:
    """For those of these tokens that are still valid."""
    by_digest = {_digest(text): text for text in texts}
    with runtime.db.read() as session:
        found, now = users.tokens_with_users(session, by_digest), runtime.now()
    return {
        by_digest[each.digest]: Actor(each.name, each.is_admin, each.grants)
        for each in found
        if _state(each, now) == "valid"
    }


def begin_session(runtime: Runtime, text: str) -> str:
    """A secret for a browser's cookie. It opens only the dashboard, and ends with its token."""
    with runtime.db.write() as session:
        found, now = _valid(runtime, session, text, is_session=False), runtime.now()
        users.forget_sessions(session, now)
        lifetime_s = min(SESSION_S, (found.expires_at or float("inf")) - now)
        events.record(session, now, "user", f"{found.name} signed in to the dashboard")
        return create(runtime, session, found.name, lifetime_s, found.id)["token"]


def end_session(runtime: Runtime, text: str) -> None:
    with runtime.db.write() as session:
        users.revoke(session, [_valid(runtime, session, text, is_session=True).id], runtime.now())
