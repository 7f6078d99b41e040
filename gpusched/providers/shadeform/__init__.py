"""Shadeform: other clouds' machines, spot and on demand, from one prepaid wallet."""

from typing import TYPE_CHECKING

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Plugin, ProviderConfig

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class ShadeformConfig(ProviderConfig):
    api_key: ApiKey
    url: BaseUrl = "https://api.shadeform.ai"


def _adapter(config: ShadeformConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.shadeform.adapter import Shadeform

    return Shadeform(
        config.api_key.get_secret_value(), config.url, context.limiter, context.timeout_s
    )


PLUGIN = Plugin(
    name="shadeform",
    config=ShadeformConfig,
    adapter=_adapter,
    capabilities=Capabilities(extends_timer=True, virtual_machines=True),
    order=40,
)
