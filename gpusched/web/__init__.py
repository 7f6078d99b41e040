"""The read-only dashboard, with /metrics and /healthz. It reads stores, and never a provider."""

from gpusched.web.app import make_app, serve

__all__ = ["make_app", "serve"]
