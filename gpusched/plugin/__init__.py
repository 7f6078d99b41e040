"""What the author of a provider may rely on: the names in `__all__`. See docs/plugins.md."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Names, Plugin, ProviderConfig
from gpusched.placement.offer import Offer
from gpusched.providers.base import (
    AuthError,
    CreateResult,
    Declined,
    Gang,
    InsufficientFunds,
    InvalidRequest,
    Machine,
    OfferQuery,
    OfferUnavailable,
    Provider,
    ProviderContext,
    ProviderError,
    Purchase,
    RateLimited,
    ScanResult,
    StopCause,
)
from gpusched.providers.rate_limits import RateLimiter
from gpusched.providers.watchdog import watchdog_script
from gpusched.remote.access import Access, PluginTarget, SshTarget
from gpusched.remote.transports.base import Transport
from gpusched.spec.pools import PoolConfig

if TYPE_CHECKING:
    from gpusched.providers.http import ApiClient

__all__ = [
    "Access", "ApiClient", "ApiKey", "AuthError", "BaseUrl", "Capabilities", "CreateResult",
    "Declined", "Gang", "InsufficientFunds", "InvalidRequest", "Machine", "Names", "Offer",
    "OfferQuery", "OfferUnavailable", "Plugin", "PluginTarget", "PoolConfig", "Provider",
    "ProviderConfig", "ProviderContext", "ProviderError", "Purchase", "RateLimited", "RateLimiter",
    "ScanResult", "SshTarget", "StopCause", "Transport", "watchdog_script",
]  # fmt: skip

if "pytest" in sys.modules:  # so that a failed contract test shows its values
    sys.modules["pytest"].register_assert_rewrite(f"{__name__}.testing")


def __getattr__(name: str) -> Any:
    """Plugins are loaded at every start, which should not wait for `requests`."""
    if name != "ApiClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("gpusched.providers.http").ApiClient
