"""Adding, changing and removing users."""

import re

from gpusched import protocol, results
from gpusched.actor import DEFAULT_OWNER, GRANTS
from gpusched.errors import InputError, NotFound
from gpusched.periodic import emergency
from gpusched.runtime import Runtime
from gpusched.services import tokens
from gpusched.services.views import usd
from gpusched.settings import MARKETS
from gpusched.spec.units import shown
from gpusched.store import Session, events, jobs, markets, users
from gpusched.store.models import User

_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,59}")
_LIMITS = ("daily_budget_usd", "monthly_budget_usd", "max_machines")


def exist(runtime: Runtime) -> bool:
    """True for good once one was added, so that removing the last opens nothing to strangers."""
    with runtime.db.read() as session:
        return users.any_ever(session)


def add(runtime: Runtime, request: protocol.AddUser) -> results.NewToken:
    """A name that was removed comes back with its old jobs, but with nothing else."""
    runtime.actor.require_admin("add users")
    if not _NAME.fullmatch(name := request.name) or name == DEFAULT_OWNER:
        raise InputError(
            f"name: {shown(name)} cannot be used; give up to 60 lower-case letters, digits, dots"
            f" and dashes, and not {DEFAULT_OWNER!r}"
        )
    with runtime.db.write() as session:
        jobs.lock_queue(session)
        if (user := users.find(session, name)) and not user.removed:
            raise InputError(
                f"name: {name} exists; `gpusched users tokens {name} --new` adds a token"
            )
        if user is None:
            session.add(user := User(name=name, grants={}))
        user.removed, user.created_at = False, runtime.now()
        _apply(runtime, session, user, request, set(protocol.UserChanges.model_fields))
        _record(
            runtime, session, f"{name} was added as {'an admin' if user.is_admin else 'a member'}"
        )
        session.flush()
        return tokens.create(runtime, session, name, request.expires)


def change(runtime: Runtime, name: str, changes: protocol.UserChanges) -> results.User:
    runtime.actor.require_admin("change users")
    if not (given := changes.model_fields_set):
        raise InputError("nothing to change was given; see `gpusched users set --help`")
    with runtime.db.write() as session:
        jobs.outdate_plans(jobs.lock_queue(session))  # a plan may rest on what is taken away
        user = _find(session, name)
        _apply(runtime, session, user, changes, given)
        values = changes.model_dump(mode="json", include=given)
        listed = ", ".join(f"{key} {value}" for key, value in values.items())
        _record(runtime, session, f"{name} was given {listed}")
    runtime.ask_for_match()
    return _view(user)


def _apply(
    runtime: Runtime, session: Session, user: User, changes: protocol.UserChanges, given: set[str]
) -> None:
    pools = {"local", *runtime.settings.pools}
    pools |= {state.name for state in markets.states(session) if "@" not in state.name}
    if unknown := [name for name in changes.pools if name not in pools - set(MARKETS)]:
        known = ", ".join(sorted(pools - set(MARKETS)))
        raise InputError(f"pools: there is no pool {shown(unknown[0])}; choose from {known}")
    if wrong := [url for url in changes.urls if not re.match(r"(s3|gs|gcs|hf|https)://", url)]:
        raise InputError(f"urls: {shown(wrong[0])} is not a URL such as s3://data/{user.name}")
    if "admin" in given:
        user.is_admin = changes.admin
    for limit in given.intersection(_LIMITS):
        setattr(user, limit, getattr(changes, limit))
    user.grants = user.grants | {n: list(getattr(changes, n)) for n in given.intersection(GRANTS)}


def remove(runtime: Runtime, name: str) -> results.RemovedUser:
    """Their tokens and secrets go, and their unfinished jobs are cancelled. Their history stays."""
    runtime.actor.require_admin("remove users")
    with runtime.db.write() as session:
        jobs.outdate_plans(jobs.lock_queue(session))
        user = _find(session, name)
        user.removed, user.is_admin, user.grants = True, False, {}
        users.revoke(session, [token.id for token in users.tokens(session, name)], runtime.now())
        for secret in users.secrets(session, name):
            session.delete(secret)
        _record(runtime, session, f"{name} was removed")
        unfinished = jobs.unfinished_of(session, name)
    cancelled = [id for each in unfinished for id in emergency.cancel(runtime, each, force=False)]
    return {"name": name, "cancelled": cancelled}


def list_all(runtime: Runtime) -> results.Users:
    runtime.actor.require_admin("list users")
    with runtime.db.read() as session:
        return {"users": [_view(user) for user in users.everyone(session) if not user.removed]}


def me(runtime: Runtime) -> results.User:
    with runtime.db.read() as session:
        return _view(_find(session, runtime.actor.name))


def tokens_of(runtime: Runtime, name: str) -> results.Tokens:
    with runtime.db.read() as session:
        return tokens.listed(runtime, session, _own_or_any(runtime, session, name))


def add_token(runtime: Runtime, name: str, request: protocol.AddToken) -> results.NewToken:
    runtime.actor.require_admin("make tokens")  # or a member could outlast a token's expiry
    with runtime.db.write() as session:
        made = tokens.create(runtime, session, _find(session, name).name, request.expires)
        _record(runtime, session, f"{name} was given the token {made['token_id']}")
    return made


def revoke_token(runtime: Runtime, name: str, token_id: str) -> results.Tokens:
    with runtime.db.write() as session:
        owned = users.tokens(session, _own_or_any(runtime, session, name))
        if token_id not in (token.id for token in owned):
            raise NotFound(f"{name} has no token {shown(token_id)}")
        users.revoke(session, [token_id], runtime.now())
        _record(runtime, session, f"{name}'s token {token_id} was revoked")
        return tokens.listed(runtime, session, name)


def _own_or_any(runtime: Runtime, session: Session, name: str) -> str:
    if name != runtime.actor.name:
        runtime.actor.require_admin("see or revoke another user's tokens")
    return _find(session, name).name


def _find(session: Session, name: str) -> User:
    user = users.find(session, name) if _NAME.fullmatch(name) else None
    if user is None or user.removed:
        raise NotFound(f"there is no user {shown(name)}; `gpusched users list` lists them")
    return user


def _record(runtime: Runtime, session: Session, deed: str) -> None:
    events.record(session, runtime.now(), "user", runtime.actor.signed(deed))


def _view(user: User) -> results.User:
    return {
        "name": user.name,
        "admin": user.is_admin,
        "daily_budget_usd": usd(user.daily_budget_usd),
        "monthly_budget_usd": usd(user.monthly_budget_usd),
        "max_machines": user.max_machines,
        "secrets": user.grants.get("secrets", []),
        "pools": user.grants.get("pools", []),
        "urls": user.grants.get("urls", []),
        "volumes": user.grants.get("volumes", []),
    }
