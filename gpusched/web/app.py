"""The Flask application: its routes, error pages and response headers."""

import logging

from flask import Flask, Response, render_template
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import Forbidden, HTTPException, ServiceUnavailable

from gpusched import errors
from gpusched.errors import ServiceError
from gpusched.runtime import Runtime
from gpusched.services.metrics import Metrics
from gpusched.web import actions, formats, pages, sign_in
from gpusched.web.arguments import current_runtime

log = logging.getLogger(__name__)

MOST_FORM_BYTES = 1024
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
    app.jinja_env.filters.update(formats.FILTERS)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.register_blueprint(pages.blueprint)
    app.register_blueprint(actions.blueprint)
    app.register_blueprint(sign_in.blueprint)
    app.config["MAX_CONTENT_LENGTH"] = MOST_FORM_BYTES
    app.before_request(sign_in.Admission(runtime, address))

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
        current_runtime().actor.require_admin("read the metrics")
        return Response(generate_latest(Metrics(runtime)), content_type=CONTENT_TYPE_LATEST)

    app.register_error_handler(HTTPException, _error_page)
    app.register_error_handler(errors.Forbidden, lambda error: _error_page(Forbidden(str(error))))
    app.register_error_handler(
        ServiceError, lambda error: _error_page(ServiceUnavailable(str(error)))
    )
    return app


def _error_page(error: HTTPException) -> Response:
    return Response(render_template("error.html", error=error), error.code, error.get_headers())
