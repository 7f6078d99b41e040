"""Turning settings into providers. Adapters are imported only when they are used."""

import socket
from collections.abc import Callable
from importlib import import_module

from gpusched.providers.base import Provider
from gpusched.providers.pacing import Pacer
from gpusched.settings import MARKETS, Settings

GCP_SCANS_PER_CATALOGUE = 180  # its price list is large, and seldom changes


def credential_name(market: str) -> str:
    return "GPUSCHED_GCP_PROJECT" if market == "gcp" else f"{market.upper()}_API_KEY"


def has_credentials(settings: Settings, market: str) -> bool:
    return bool(settings.gcp_project if market == "gcp" else getattr(settings, f"{market}_api_key"))


def open_provider(name: str, settings: Settings, pacer: Pacer) -> Provider | None:
    """None for a market without a key, and for a name that the settings do not know."""
    if name == "local":
        from gpusched.providers.local import Local

        return Local(socket.gethostname(), settings.local_gpus, settings.home / "runs")
    if name in settings.pools:
        from gpusched.providers.pools import open_pool

        return open_pool(name, settings.pools[name])
    if name not in MARKETS or not has_credentials(settings, name):
        return None
    if name == "gcp":
        return _gcp(settings, pacer)
    adapter: Callable[..., Provider] = getattr(
        import_module(f"gpusched.providers.{name}"), name.capitalize()
    )
    key = getattr(settings, f"{name}_api_key").get_secret_value()
    return adapter(key, getattr(settings, f"{name}_url"), pacer, settings.provider_timeout)


def _gcp(settings: Settings, pacer: Pacer) -> Provider:
    from gpusched.providers.gcp import Gcp

    token = settings.gcp_access_token
    return Gcp(
        settings.gcp_project or "",
        settings.gcp_zones,
        settings.gcp_image,
        settings.gcp_url,
        settings.gcp_billing_url,
        token.get_secret_value() if token else None,
        pacer,
        settings.provider_timeout,
        catalogue_life_s=settings.scan_interval * GCP_SCANS_PER_CATALOGUE,
    )
