"""What a provider declares about itself. It is loaded at every start, so it imports little."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, SecretStr

from gpusched.spec.pools import PoolConfig
from gpusched.spec.units import parse_money


def split_at(separators: str) -> BeforeValidator:
    return BeforeValidator(
        lambda value: re.findall(f"[^{separators}]+", value) if isinstance(value, str) else value
    )


def _origin_only(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.path.strip("/"):
        raise ValueError("give the scheme and host without a path, such as https://example.com")
    return url.rstrip("/")


def _header_safe(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key has no spaces or special characters; copy it again")
    return SecretStr(text)


ApiKey = Annotated[SecretStr, AfterValidator(_header_safe)]
BaseUrl = Annotated[str, AfterValidator(_origin_only)]
Names = Annotated[tuple[str, ...], split_at(r"\s,")]
Words = Annotated[tuple[str, ...], split_at(r"\s")]
Rate = Annotated[Decimal, BeforeValidator(parse_money)]


class ProviderConfig(BaseModel):
    """The settings of a market. Field `x` of plugin `acme` becomes the setting `acme_x`.

    The market is used once every required field is set. A `SecretStr` field is hidden everywhere,
    and a field with `repr=False` is masked in recorded API calls.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """How a provider differs from the default: a market that rents labelled containers."""

    rents: bool = True  # False for a pool
    lists_machines: bool = True  # False if `machines` cannot know what is in use (plain slots)
    labels_machines: bool = True  # False if a machine cannot carry `Purchase.label`
    bills_while_booting: bool = True  # the rent; the disk is always assumed to be billed
    has_timer: bool = True  # False if the provider ignores `Purchase.end_within_s`
    extends_timer: bool = False  # `extend` moves the provider's own shutdown timer
    parks: bool = False  # a rental can stop itself and keep its disk: see `park` and `start`
    parks_spot: bool = True  # False if only on-demand rentals can park
    preemption_notice_s: float = 0  # how long a spot rental is warned before it is taken back
    virtual_machines: bool = False  # gpusched itself starts the job's image, in Docker
    assigns_gpus: bool = False  # each offer is a fixed set of devices, in CUDA_VISIBLE_DEVICES
    pool_runs_images: bool = False  # a pool whose offers set `pulls_image`
    on_worker_host: bool = False  # each worker offers its own host's GPUs

    def can_park(self, kind: str) -> bool:
        """Whether every rental of this kind can. A job's kind "any" includes spot."""
        return self.parks and (self.parks_spot or kind == "on-demand")


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """The object that an entry point in the group `gpusched.providers` names."""

    name: str  # of a market, or the `type` of a pool
    config: type[ProviderConfig] | type[PoolConfig]
    # Takes the config and a ProviderContext, imports the adapter, and returns the Provider.
    adapter: Callable[[Any, Any], Any]
    capabilities: Capabilities = field(default_factory=Capabilities)
    title: str | None = None  # for messages, if the name is an abbreviation
    order: int = 100  # the lowest is listed first, and wins a tie between equal offers

    @property
    def is_pool_type(self) -> bool:
        return issubclass(self.config, PoolConfig)
