"""The routes of users, tokens and secrets."""

from gpusched import protocol, results
from gpusched.api.routing import Acting, Name, new_router
from gpusched.services import secrets, users

router = new_router()


@router.get("/me")
def me(runtime: Acting) -> results.User:
    """Describe the user whose token this is."""
    return users.me(runtime)


@router.get("/users")
def list_users(runtime: Acting) -> results.Users:
    """List the users. For admins."""
    return users.list_all(runtime)


@router.post("/users")
def add_user(runtime: Acting, request: protocol.AddUser) -> results.NewToken:
    """Add a user, and give their first token. For admins."""
    return users.add(runtime, request)


@router.patch("/users/{user}")
def change_user(runtime: Acting, user: Name, changes: protocol.UserChanges) -> results.User:
    """Change a user's role, limits or grants. For admins."""
    return users.change(runtime, user, changes)


@router.delete("/users/{user}")
def remove_user(runtime: Acting, user: Name) -> results.RemovedUser:
    """Remove a user, and cancel their unfinished jobs. For admins."""
    return users.remove(runtime, user)


@router.get("/users/{user}/tokens")
def list_tokens(runtime: Acting, user: Name) -> results.Tokens:
    """List a user's tokens by their ids."""
    return users.tokens_of(runtime, user)


@router.post("/users/{user}/tokens")
def add_token(runtime: Acting, user: Name, request: protocol.AddToken) -> results.NewToken:
    """Make another token. For admins."""
    return users.add_token(runtime, user, request)


@router.delete("/users/{user}/tokens/{token_id}")
def revoke_token(runtime: Acting, user: Name, token_id: Name) -> results.Tokens:
    """Revoke a token."""
    return users.revoke_token(runtime, user, token_id)


@router.get("/secrets")
def list_secrets(runtime: Acting) -> results.Secrets:
    """List the names of the secrets that your jobs may ask for."""
    return secrets.list_all(runtime)


@router.put("/secrets/{name}")
def set_secret(runtime: Acting, name: Name, request: protocol.SecretValue) -> results.Secrets:
    """Store a secret of your own."""
    return secrets.store(runtime, name, request)


@router.delete("/secrets/{name}")
def remove_secret(runtime: Acting, name: Name) -> results.Secrets:
    """Delete a secret of your own."""
    return secrets.remove(runtime, name)
