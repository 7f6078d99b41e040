"""The Flask application and its server."""

import waitress
from flask import Flask

from gpusched.lifecycle.runtime import Runtime


def make_app(runtime: Runtime) -> Flask:
    app = Flask(__name__)

    @app.get("/healthz")
    def healthz() -> str:
        runtime.require_schema()
        return "ok\n"

    return app


def serve(runtime: Runtime, address: str, port: int) -> None:
    waitress.serve(make_app(runtime), host=address, port=port)
