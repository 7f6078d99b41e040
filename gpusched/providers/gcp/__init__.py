"""Google Compute Engine, through plain REST: spot and on-demand VMs."""

from typing import TYPE_CHECKING

from pydantic import Field

from gpusched.discovery.plugins import (
    ApiKey,
    BaseUrl,
    Capabilities,
    Names,
    Plugin,
    ProviderConfig,
    Rate,
)

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


SCANS_PER_CATALOGUE = 180  # the price list is large, and seldom changes


class GcpConfig(ProviderConfig):
    project: str = Field(repr=False)
    zones: Names = ("us-central1-a", "us-central1-b", "us-central1-c")
    image: str = (
        "projects/deeplearning-platform-release/global/images/family/"
        "common-cu129-ubuntu-2404-nvidia-580"
    )
    url: BaseUrl = "https://compute.googleapis.com"
    billing_url: BaseUrl = "https://cloudbilling.googleapis.com"
    access_token: ApiKey | None = None
    max_price: Rate | None = None  # for gpusched.compat, whose callers cannot give one


def _adapter(config: GcpConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.gcp.adapter import Gcp

    return Gcp(
        config.project,
        config.zones,
        config.image,
        config.url,
        config.billing_url,
        config.access_token.get_secret_value() if config.access_token else None,
        context.limiter,
        context.timeout_s,
        catalogue_life_s=context.scan_interval_s * SCANS_PER_CATALOGUE,
    )


PLUGIN = Plugin(
    name="gcp",
    config=GcpConfig,
    adapter=_adapter,
    capabilities=Capabilities(bills_while_booting=False, parks=True, virtual_machines=True),
    order=50,
)
