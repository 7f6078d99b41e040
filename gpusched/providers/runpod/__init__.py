"""Runpod, through REST v2: on-demand pods, priced per GPU."""

from typing import TYPE_CHECKING

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Plugin, ProviderConfig

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


class RunpodConfig(ProviderConfig):
    api_key: ApiKey
    url: BaseUrl = "https://api.runpod.io"


def _adapter(config: RunpodConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.runpod.adapter import Runpod

    return Runpod(config.api_key.get_secret_value(), config.url, context.limiter, context.timeout_s)


PLUGIN = Plugin(
    name="runpod",
    capabilities=Capabilities(has_timer=False),
    config=RunpodConfig,
    adapter=_adapter,
    order=20,
)
