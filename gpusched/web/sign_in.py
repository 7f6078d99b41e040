"""Who is asking: a session that was begun with a token, a read-only login, or anyone at all."""

import hashlib
import hmac
from contextlib import suppress

from flask import Blueprint, abort, g, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import TooManyRequests, Unauthorized

from gpusched.errors import NotSignedIn
from gpusched.runtime import Runtime
from gpusched.services import tokens, users
from gpusched.services.sign_in import WINDOW_S, Throttle, TooManyFailures
from gpusched.text import is_loopback
from gpusched.web.arguments import current_runtime
from gpusched.web.listening import split_logins

blueprint = Blueprint("sign_in", __name__)

COOKIE = "gpusched_session"
_OTHER_SITES = ("cross-site", "same-site")
_BASIC = WWWAuthenticate("basic", {"realm": "gpusched"})


class Admission:
    """Runs before every request. Only a session sets `g.user`, which allows changes."""

    def __init__(self, runtime: Runtime, address: str) -> None:
        self._runtime, self._is_on_loopback = runtime, is_loopback(address)
        self._logins = runtime.settings.web_basic_auth
        self._token_failures, self._password_failures = Throttle(), Throttle()

    def __call__(self) -> Response | None:
        is_open = request.endpoint in ("healthz", "static")
        # Against DNS rebinding: a web page can point its own name at 127.0.0.1 and read this.
        is_renamed = self._is_on_loopback and not is_loopback(_requested_host())
        if is_open and not is_renamed:
            return None
        self._runtime.require_schema()
        has_users = users.exist(self._runtime)
        if is_renamed and not has_users:
            abort(400, "This dashboard answers only to localhost and loopback addresses.")
        try:
            return None if is_open else self._admit(has_users)
        except TooManyFailures as error:
            raise TooManyRequests(str(error), retry_after=WINDOW_S) from None
        except NotSignedIn as error:
            if not has_users:
                raise Unauthorized(www_authenticate=_BASIC) from None
            page = Response(render_template("sign_in.html", problem=str(error)), 401)
            page.mimetype = "text/html"
            # The sign-in page itself must not bring up the browser's prompt.
            if self._logins and request.blueprint != blueprint.name:
                page.www_authenticate = _BASIC
            return page

    def _admit(self, has_users: bool) -> Response | None:
        runtime, address, given = self._runtime, request.remote_addr or "", request.authorization
        if request.method == "POST" and request.headers.get("Sec-Fetch-Site") in _OTHER_SITES:
            abort(403, "That request came from another site.")
        if has_users and request.endpoint == "sign_in.sign_in":
            if request.method != "POST":
                raise NotSignedIn
            with self._token_failures.counting(address):
                return _signed_in(
                    tokens.begin_session(runtime, request.form.get("token", "").strip())
                )
        if session := request.cookies.get(COOKIE):
            with suppress(NotSignedIn):
                g.user = tokens.authenticate(runtime, session, is_session=True)
        if "user" in g:
            g.runtime = runtime.acting_as(g.user)
            g.form_token = hashlib.sha256(f"form {session}".encode()).hexdigest()
        elif given and given.type == "bearer" and has_users:  # for Prometheus
            with self._token_failures.counting(address):
                g.runtime = runtime.acting_as(tokens.authenticate(runtime, given.token or ""))
        elif given and given.type == "basic" and self._logins:
            if self._password_failures.is_blocked(address):  # since a password can be guessed
                raise TooManyFailures
            with self._password_failures.counting(address):
                _check_login(f"{given.username}:{given.password}", self._logins.get_secret_value())
            g.runtime = runtime
        elif has_users or self._logins:
            raise NotSignedIn
        else:
            g.runtime = runtime
        if request.method == "POST" and request.routing_exception is None:
            require_session()
            if not hmac.compare_digest(
                request.form.get("form_token", "").encode(), g.form_token.encode()
            ):
                abort(403, "That form is not from this session. Open the page again.")
        return None


def require_session() -> None:
    if "user" not in g:
        abort(403, "Changes need a sign-in with a token.")


def _requested_host() -> str:
    host = request.headers.get("Host", "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _check_login(login: str, logins: str) -> None:
    known = [spelling for each in split_logins(logins) for spelling in (each, each.rstrip())]
    if not any(hmac.compare_digest(login.lstrip().encode(), each.encode()) for each in known):
        raise NotSignedIn


def _signed_in(session: str) -> Response:
    response = redirect(url_for("pages.overview"), 303)
    is_secure = request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"
    response.set_cookie(
        COOKIE, session, tokens.SESSION_S, secure=is_secure, httponly=True, samesite="Lax"
    )
    return response


@blueprint.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> Response:
    """`Admission` answers for this page, unless there are no users."""
    abort(404, "There are no users to sign in. `gpusched users add NAME --admin` adds the first.")


@blueprint.post("/sign-out")
def sign_out() -> Response:
    tokens.end_session(current_runtime(), request.cookies[COOKIE])
    response = redirect(url_for(".sign_in"), 303)
    response.delete_cookie(COOKIE)
    return response
