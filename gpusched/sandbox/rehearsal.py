"""The scripted market of `gpusched run --sandbox`: too dear, then cheap, then one preemption."""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from gpusched.errors import InputError
from gpusched.placement import gpus, images
from gpusched.placement.offer import ZERO, Kind
from gpusched.sandbox.image import Image
from gpusched.sandbox.market import Market, usd
from gpusched.sandbox.records import Host
from gpusched.sandbox.server import MARKETS, Sandbox
from gpusched.spec import JobSpec

HOSTS_PER_MARKET = 3
BOOT_S = 2
DEAR_FOR_S = 3
PREEMPT_AFTER_S = 2
# All-in prices, as parts of the job's limit.
DEAR = Decimal(41) / 35
CHEAP = Decimal(26) / 35
DISK = Decimal("0.01")
STEP_BETWEEN_HOSTS = Decimal("0.02")
ON_DEMAND_OVER_SPOT = Decimal("1.5")
WITHOUT_SPOT = ("runpod",)
STEADY = ("gcp", "aws")  # their adapters keep prices for hours, and would miss the drop
COUNTRIES = ("US", "CA", "DE", "NL", "FI", "JP", "GB", "FR", "AU", "SG")
NETWORK = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|PIP_((EXTRA_)?INDEX_URL|FIND_LINKS|NO_INDEX|CERT|TRUSTED_HOST)"
)


@contextmanager
def rehearse(
    folder: Path, spec: JobSpec, checkpointed: Callable[[], bool] | None = None
) -> Iterator[dict[str, str]]:
    """Yields the settings that point gpusched at the market.

    `checkpointed` tells whether a checkpoint has been saved; without it, the time tells.
    """
    if not spec.price_limit:
        raise InputError("max_price: the sandbox is a market, so give one, such as 0.35")
    names = [name for name in spec.providers or ["vast"] if name in MARKETS]
    if not names:
        raise InputError(f"providers: the sandbox has no pools; name one of {', '.join(MARKETS)}")
    with Sandbox(folder, names, image=Image(env=_network_settings())) as sandbox:
        script = _Script(sandbox, spec, spec.price_limit, checkpointed)
        thread = threading.Thread(target=script.play, name="rehearsal", daemon=True)
        thread.start()
        try:
            yield sandbox.env()
        finally:
            script.over.set()
            thread.join()


def remove_mounts(folder: Path, specs: Iterable[JobSpec]) -> None:
    """A mount at an absolute path is a link on this computer, into the rehearsal's `folder`."""
    for link in (Path(path) for spec in specs for path in spec.mounts if path.startswith("/")):
        if link.is_symlink() and link.readlink().is_relative_to(folder.resolve()):
            link.unlink()


def _network_settings() -> dict[str, str]:
    """A rehearsal reaches the internet the way that this computer does."""
    return {name: value for name, value in os.environ.items() if NETWORK.fullmatch(name)}


class _Script:
    def __init__(
        self,
        sandbox: Sandbox,
        spec: JobSpec,
        limit: Decimal,
        checkpointed: Callable[[], bool] | None,
    ) -> None:
        self.sandbox = sandbox
        self.spec = spec
        self.limit = limit
        self.checkpointed = checkpointed or self._checkpoint_is_overdue
        self.over = threading.Event()
        for market in sandbox.markets:
            fields = _fitting_host(spec)
            if market.name == "vast":  # its hosts name their own prices
                fields["disk_price"] = round(limit * DISK / usd(spec.disk_gb), 9)
            for _ in range(HOSTS_PER_MARKET):
                market.add(limit, None if market.name in WITHOUT_SPOT else limit, **fields)
            if spec.volume:
                host = next(iter(market.hosts.values()))
                market.account.extra["volumes"] = [
                    {"id": spec.volume, "name": spec.volume, "dataCenter": host.extra["centre"]}
                ]
        self._set_prices(DEAR)

    def play(self) -> None:
        ledger = self.sandbox.ledger
        if not self._wait(lambda: ledger.calls(operation="search"), then_s=DEAR_FOR_S):
            return
        self._set_prices(CHEAP)
        if not self.spec.checkpoint or self.spec.kind == "on-demand":
            return
        if self._wait(lambda: ledger.live() and self.checkpointed(), then_s=PREEMPT_AFTER_S):
            first = ledger.rentals()[0]
            if first.kind == "spot":
                market = self.sandbox.market(first.market)
                with market.lock:
                    market.remove(first.host)
                    market.preempt(first)

    def _wait(self, condition: Callable[[], object], then_s: float) -> bool:
        while not condition():
            if self.over.wait(0.2):
                return False
        return not self.over.wait(then_s)

    def _checkpoint_is_overdue(self) -> bool:
        running_at = self.sandbox.ledger.rentals()[0].running_at or math.inf
        return time.time() > running_at + self.spec.checkpoint_every + 10

    def _set_prices(self, part_of_limit: Decimal) -> None:
        """The kind that the job would take costs that much; on demand is always the dearer."""
        for market in self.sandbox.markets:
            takes_spot = self.spec.kind != "on-demand" and market.name not in WITHOUT_SPOT
            part = CHEAP if market.name in STEADY else part_of_limit
            with market.lock:
                for index, host in enumerate(market.hosts.values()):
                    all_in = self.limit * (part + index * STEP_BETWEEN_HOSTS)
                    spot = all_in if takes_spot else all_in / ON_DEMAND_OVER_SPOT
                    market.set_price(
                        host,
                        self._rent(market, host, "on-demand", spot * ON_DEMAND_OVER_SPOT),
                        host.spot_price and self._rent(market, host, "spot", spot),
                    )

    def _rent(self, market: Market, host: Host, kind: Kind, all_in: Decimal) -> Decimal:
        rent = max(all_in - host.disk_price * usd(self.spec.disk_gb), all_in / 10)
        return round(rent / (1 + market.rules.fee.get(kind, ZERO)), 5)


def _fitting_host(spec: JobSpec) -> dict[str, Any]:
    placement, needs = spec.placement, images.needs(spec)
    least_vram_gb = spec.min_vram_gb or 0
    names = spec.gpu or ("RTX 4090", "L40S", "H100", "H200", "B200", "B300")
    gpu = next((n for n in names if (gpus.nominal_vram_gb(n) or 80) >= least_vram_gb), names[0])
    countries = spec.regions or (*placement.preferred_countries, *COUNTRIES)
    floors = {
        "cpus": (16, math.ceil(spec.cpus or 0)),
        "memory_gb": (64, spec.memory_gb),
        "disk_gb": (500, spec.disk_gb),
        "download_mbps": (900, placement.min_host_download_mbps),
        "upload_mbps": (900, placement.min_host_upload_mbps),
        "cuda": (12.8, needs.min_cuda),
        "compute_capability": (8.9, needs.min_compute_capability),
        "dlperf": (100, placement.min_dlperf),
        "reliability": (0.99, placement.min_reliability),
        "max_duration_s": (30 * 86400, 2 * (spec.max_runtime or 0)),
    }
    return {name: max(usual, floor or 0) for name, (usual, floor) in floors.items()} | {
        "gpu": gpus.canonical(gpu),
        "gpu_count": max(spec.gpu_count, 1),
        "vram_gb": gpus.nominal_vram_gb(gpu)
        or max(80 if gpus.is_known(gpu) else 24, least_vram_gb),
        "country": next((c for c in countries if c not in placement.blocked_countries), "IS"),
        "boot_s": BOOT_S,
    }
