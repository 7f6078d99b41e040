"""The Flask application: access control, response headers and the server."""

import hmac
import logging
import socket

import waitress
from flask import Flask, Response, abort, render_template, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import HTTPException, ServiceUnavailable, Unauthorized

from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.services.metrics import Metrics
from gpusched.web import formats, pages
from gpusched.web.listening import is_loopback, split_logins

log = logging.getLogger(__name__)

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src 'self'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def make_app(runtime: Runtime, address: str) -> Flask:
    app = Flask(__name__)
    app.extensions["gpusched"] = runtime
    app.jinja_env.filters.update(formats.FILTERS)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.register_blueprint(pages.blueprint)
    logins = runtime.settings.web_basic_auth

    @app.before_request
    def admit() -> None:
        # Against DNS rebinding: a web page can point its own name at 127.0.0.1 and read this.
        if is_loopback(address) and not is_loopback(_requested_host()):
            abort(400, "This dashboard answers only to localhost and loopback addresses.")
        if request.endpoint in ("healthz", "static"):
            return
        if logins and not _has_logged_in(logins.get_secret_value()):
            raise Unauthorized(www_authenticate=WWWAuthenticate("basic", {"realm": "gpusched"}))
        runtime.require_schema()

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.get("/healthz")
    def healthz() -> Response:
        """Needs no login, so the cause of a failure goes to the log only."""
        try:
            runtime.require_schema()
        except ServiceError as error:
            log.warning("%s", error)
            return Response("the database cannot be used\n", 503, mimetype="text/plain")
        return Response("ok\n", mimetype="text/plain")

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(Metrics(runtime)), content_type=CONTENT_TYPE_LATEST)

    app.register_error_handler(HTTPException, _error_page)
    app.register_error_handler(
        ServiceError, lambda error: _error_page(ServiceUnavailable(str(error)))
    )
    return app


def _requested_host() -> str:
    host = request.headers.get("Host", "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _has_logged_in(logins: str) -> bool:
    given = request.authorization
    if given is None or given.type != "basic":
        return False
    login = f"{given.username}:{given.password}".encode()
    known = [spelling for each in split_logins(logins) for spelling in (each, each.rstrip())]
    return any(hmac.compare_digest(login.lstrip(), each.encode()) for each in known)


def _error_page(error: HTTPException) -> Response:
    return Response(render_template("error.html", error=error), error.code, error.get_headers())


def serve(runtime: Runtime, listener: socket.socket) -> None:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # warns of any request that waits
    app = make_app(runtime, listener.getsockname()[0])
    waitress.serve(app, sockets=[listener], ident="gpusched", max_request_body_size=1024)
