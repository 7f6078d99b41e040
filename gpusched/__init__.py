"""Queue GPU jobs with a price limit. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpusched.errors import GpuschedError, InputError, JobFailed, ServiceError

if TYPE_CHECKING:
    from gpusched.client import Client
    from gpusched.client.producer import launch

__all__ = ["Client", "GpuschedError", "InputError", "JobFailed", "ServiceError", "launch"]

_HEAVY = {"Client": "gpusched.client", "launch": "gpusched.client.producer"}


def __getattr__(name: str) -> Any:
    """Celery and SQLAlchemy take a second to load, which `gpusched --help` should not wait for."""
    if name not in _HEAVY:
        raise AttributeError(f"module 'gpusched' has no attribute {name!r}")
    return getattr(import_module(_HEAVY[name]), name)
