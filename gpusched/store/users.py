"""Users, their tokens and their secrets."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, delete, select, update
from sqlalchemy.orm import Session

from gpusched.actor import DEFAULT_OWNER, Actor
from gpusched.store.database import insert_missing
from gpusched.store.models import Secret, Token, User

_ALL = select(User).order_by(User.name)
_ANY = select(select(User.name).exists())
_WITH_USERS = (
    select(Token.digest, Token.id, Token.parent_id, Token.expires_at, Token.revoked_at)
    .add_columns(User.name, User.is_admin, User.grants)
    .join(User)
    .where(~User.removed)
)
_BY_DIGEST = _WITH_USERS.where(Token.digest == bindparam("digest"))
_BY_DIGESTS = _WITH_USERS.where(Token.digest.in_(bindparam("digests", expanding=True)))


def everyone(session: Session) -> Sequence[User]:
    """With those that were removed."""
    return session.scalars(_ALL).all()


def any_ever(session: Session) -> bool:
    return bool(session.connection().scalar(_ANY))


def find(session: Session, name: str) -> User | None:
    return session.get(User, name)


def as_actor(session: Session, owner: str) -> Actor:
    if owner == DEFAULT_OWNER:
        return Actor()
    user = session.get_one(User, owner)
    return Actor(user.name, user.is_admin, user.grants)


def token_with_user(session: Session, digest: str) -> Any:
    """The columns that a sign-in needs, or None."""
    return session.connection().execute(_BY_DIGEST, {"digest": digest}).one_or_none()


def tokens_with_users(session: Session, digests: Collection[str]) -> Sequence[Any]:
    return session.connection().execute(_BY_DIGESTS, {"digests": list(digests)}).all()


def tokens(session: Session, name: str) -> Sequence[Token]:
    """Without dashboard sessions, oldest first."""
    query = select(Token).where(Token.user_name == name, Token.parent_id.is_(None))
    return session.scalars(query.order_by(Token.created_at)).all()


def revoke(session: Session, token_ids: Collection[str], now: float) -> None:
    """With the sessions that were begun with them."""
    is_named = Token.id.in_(token_ids) | Token.parent_id.in_(token_ids)
    session.execute(
        update(Token).where(is_named, Token.revoked_at.is_(None)).values(revoked_at=now)
    )


def forget_sessions(session: Session, expired_before: float) -> None:
    is_over = Token.parent_id.is_not(None), Token.expires_at < expired_before
    session.execute(delete(Token).where(*is_over))


def secrets(session: Session, owner: str) -> Sequence[Secret]:
    return session.scalars(select(Secret).where(Secret.owner == owner).order_by(Secret.name)).all()


def set_secret(session: Session, owner: str, name: str, ciphertext: bytes, now: float) -> None:
    values = {"ciphertext": ciphertext, "updated_at": now}
    insert_missing(session, Secret, owner=owner, name=name, **values)
    session.execute(update(Secret).filter_by(owner=owner, name=name).values(values))
