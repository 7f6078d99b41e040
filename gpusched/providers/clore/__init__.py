"""Clore.ai, on demand and spot, paid from the USD wallet."""

from typing import TYPE_CHECKING

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Plugin, ProviderConfig

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class CloreConfig(ProviderConfig):
    api_key: ApiKey
    url: BaseUrl = "https://api.clore.ai"


def _adapter(config: CloreConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.clore.adapter import Clore

    return Clore(config.api_key.get_secret_value(), config.url, context.limiter, context.timeout_s)


PLUGIN = Plugin(
    name="clore",
    config=CloreConfig,
    adapter=_adapter,
    capabilities=Capabilities(labels_machines=False),
    order=30,
)
