"""GPU slots on hosts that the user reaches by SSH."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpusched.discovery.plugins import Capabilities, Plugin
from gpusched.spec.pools import (
    MAX_SLOTS,
    HostName,
    Line,
    Login,
    Positive,
    ShellPool,
    as_list,
    slot_devices,
)

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


def _slot_list(value: Any) -> Any:
    """Accepts "0 1 0 1" and [0, 1]. A bare number could be a count or an index, so it is not."""
    if isinstance(value, str):
        return value.split()
    if isinstance(value, list | tuple):
        return [str(slot) for slot in value]
    raise ValueError('write the GPUs of each slot, such as "0 1" or ["0,1", "2,3"]')


def _checked_slot(slot: str) -> str:
    slot_devices(slot)
    return slot


Slots = Annotated[
    tuple[Annotated[str, AfterValidator(_checked_slot)], ...],
    BeforeValidator(_slot_list),
    Field(min_length=1, max_length=MAX_SLOTS),
]


class SshHost(Login):
    """One host of an SSH pool. What is left out comes from the pool."""

    host: HostName
    address: HostName | None = None  # where the pool's other hosts reach it
    slots: Slots | None = None
    gpu: Line | None = None
    vram_gb: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"host": value} if isinstance(value, str) else value


class SshPool(ShellPool):
    type: Literal["ssh"] = "ssh"
    hosts: Annotated[tuple[SshHost, ...], BeforeValidator(as_list), Field(min_length=1)]
    slots: Slots = ("0",)

    @model_validator(mode="after")
    def _distinct_hosts(self) -> Self:
        if len({(host.host, host.port or self.port) for host in self.hosts}) < len(self.hosts):
            raise ValueError("a host is listed twice: list it once, with more slots")
        return self

    def key_files(self) -> list[str | None]:
        return [self.key_file, *(host.key_file for host in self.hosts)]


def _adapter(config: SshPool, context: "ProviderContext") -> "Provider":
    from gpusched.providers.ssh.adapter import SshHosts

    return SshHosts(context.name, config)


PLUGIN = Plugin(
    name="ssh",
    config=SshPool,
    adapter=_adapter,
    capabilities=Capabilities(
        rents=False, lists_machines=False, bills_while_booting=False, assigns_gpus=True
    ),
    order=10,
)
