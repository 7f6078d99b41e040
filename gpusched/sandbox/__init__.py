"""GPU markets on loopback, for rehearsals and tests. Jobs on it run on this machine."""

from gpusched.sandbox.server import MARKETS, Sandbox

__all__ = ["MARKETS", "Sandbox"]
