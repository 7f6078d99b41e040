"""Amazon EC2: spot and on-demand virtual machines."""

import re
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from gpusched.discovery.plugins import ApiKey, BaseUrl, Capabilities, Names, Plugin, ProviderConfig

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext

DEFAULT_IMAGE = (
    "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)


def _regions(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ValueError("name at least one region, such as us-east-1")
    for name in names:
        if name.startswith(("cn-", "us-gov-")):
            raise ValueError(f"{name} is not supported, since it has a price list of its own")
        if not re.fullmatch(r"[a-z]{2}-[a-z]+-\d+", name):
            raise ValueError(f"{name!r} is not a region; write one like us-east-1, with no zone")
    return tuple(dict.fromkeys(names))


class AwsConfig(ProviderConfig):
    regions: Annotated[Names, AfterValidator(_regions)]
    image: str = DEFAULT_IMAGE  # an SSM parameter that holds an image's id, or the id itself
    subnets: Names = ()  # none: each zone's default subnet
    profile: str | None = Field(None, repr=False)
    access_key_id: ApiKey | None = None
    secret_access_key: ApiKey | None = None
    url: BaseUrl | None = None  # for every service and region


def _adapter(config: AwsConfig, context: "ProviderContext") -> "Provider":
    from importlib.util import find_spec

    from gpusched.providers.base import AuthError

    if find_spec("botocore") is None:
        raise AuthError("GPUSCHED_AWS_REGIONS needs botocore: install gpusched with its aws extra")
    from gpusched.providers.aws.adapter import Aws

    return Aws(config, context)


PLUGIN = Plugin(
    name="aws",
    config=AwsConfig,
    adapter=_adapter,
    capabilities=Capabilities(
        bills_while_booting=False,
        parks=True,
        parks_spot=False,
        virtual_machines=True,
        preemption_notice_s=120,
    ),
    order=60,
)
