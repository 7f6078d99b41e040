"""Acme, an imaginary GPU cloud. gpusched imports this module at every start, so it stays small."""

from typing import Literal

from gpusched.plugin import ApiKey, BaseUrl, Capabilities, Plugin, PoolConfig, ProviderConfig


class MarketConfig(ProviderConfig):
    api_key: ApiKey  # ACME_API_KEY
    url: BaseUrl = "https://api.acme.invalid"  # GPUSCHED_ACME_URL


class RackConfig(PoolConfig):
    """Acme's software on the user's own machines."""

    type: Literal["acmerack"] = "acmerack"
    api_key: ApiKey
    url: BaseUrl


def adapter(config, context):
    from gpusched_acme.adapter import Acme

    return Acme(config, context)


MARKET = Plugin(name="acme", config=MarketConfig, adapter=adapter)
POOL = Plugin(
    name="acmerack", config=RackConfig, adapter=adapter, capabilities=Capabilities(rents=False)
)
