"""Vast.ai, on demand and by bid."""

from typing import TYPE_CHECKING

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Plugin, ProviderConfig

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class VastConfig(ProviderConfig):
    api_key: ApiKey
    url: BaseUrl = "https://console.vast.ai"


def _adapter(config: VastConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.vast.adapter import Vast

    return Vast(config.api_key.get_secret_value(), config.url, context.limiter, context.timeout_s)


PLUGIN = Plugin(
    name="vast",
    config=VastConfig,
    adapter=_adapter,
    capabilities=Capabilities(bills_while_booting=False, has_timer=False, parks=True),
    order=10,
)
