"""The GPUs of the worker's own machine."""

import socket
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from gpusched.discovery.plugins import Capabilities, Plugin, ProviderConfig, Words
from gpusched.spec.pools import slot_devices

if TYPE_CHECKING:
    from gpusched.providers.base import Provider, ProviderContext


AUTO = "auto"


def _checked_slots(slots: tuple[str, ...]) -> tuple[str, ...]:
    for slot in () if slots == (AUTO,) else slots:
        slot_devices(slot)
    return slots


class LocalConfig(ProviderConfig):
    gpus: Annotated[Words, AfterValidator(_checked_slots)] = ()


def _adapter(config: LocalConfig, context: "ProviderContext") -> "Provider":
    from gpusched.providers.local.adapter import Local

    return Local(socket.gethostname(), config.gpus, context.home / "runs")


PLUGIN = Plugin(
    name="local",
    config=LocalConfig,
    adapter=_adapter,
    capabilities=Capabilities(
        rents=False,
        lists_machines=False,
        bills_while_booting=False,
        assigns_gpus=True,
        on_worker_host=True,
    ),
    order=0,
)
