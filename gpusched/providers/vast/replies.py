"""Vast.ai's offers and instances, and their meaning in common units."""

import re
from decimal import ROUND_UP, Decimal
from typing import Any, Literal

from pydantic import BaseModel, Field

from gpusched.placement.offer import Kind, Offer
from gpusched.providers.base import Billing, Machine, State, StopCause
from gpusched.providers.checked import Amount, Figure, Hostname, Price
from gpusched.remote.access import Access, SshTarget

HOURS_PER_MONTH = 720
ARCHITECTURES: dict[str | None, Literal["amd64", "arm64"]] = {"amd64": "amd64", "arm64": "arm64"}
# Docker's words for a container that it cannot make or an image that it cannot get. While an image
# loads, the status also carries a package manager's output, so the bare word "error" is no proof.
CANNOT_START = re.compile(
    r"OCI runtime \w+ failed|Error response from daemon|failed to create (shim )?task"
    r"|failed to start containers|nvidia-container-cli: .*error|unresolvable CDI devices"
    r"|pull access denied|manifest unknown|no matching manifest|docker login failed"
    r"|failed to register layer|no space left on device|docker_build\(\) error",
    re.IGNORECASE,
)
NO_SUCH_IMAGE = re.compile("pull access denied|manifest unknown", re.IGNORECASE)


class Ask(BaseModel):
    id: int
    machine_id: int | None = None
    gpu_name: str = Field(pattern=r"^[ -~]{1,80}$")
    num_gpus: int = Field(ge=1)
    dph_base: Price
    min_bid: Amount | None = None
    storage_cost: Amount
    inet_down_cost: Amount
    inet_up_cost: Amount
    gpu_ram: Figure | None = None
    cpu_cores: Figure | None = None
    cpu_cores_effective: Figure | None = None
    cpu_ram: Figure | None = None
    disk_space: Figure | None = None
    geolocation: str | None = None
    inet_down: Figure | None = None
    inet_up: Figure | None = None
    cuda_max_good: Figure | None = None
    compute_cap: Figure | None = None
    cpu_arch: str | None = None
    dlperf: Figure | None = None
    reliability: Figure | None = None
    reliability2: Figure | None = None
    verification: Literal["verified", "unverified", "deverified"] | None = None
    duration: Figure | None = None
    public_ipaddr: Hostname = None
    direct_port_start: int | None = None

    def offer(self, kind: Kind) -> Offer:
        country = re.search(r"(?:^|,)\s*([A-Z]{2})\s*$", self.geolocation or "")
        port = self.direct_port_start if 0 < (self.direct_port_start or 0) < 65535 else 22
        # Rounded up: a bid a hair too low buys a stopped instance.
        floor = (self.min_bid or self.dph_base).quantize(Decimal("1e-6"), ROUND_UP)
        return Offer(
            provider="vast",
            id=str(self.id),
            kind=kind,
            gpu=self.gpu_name,
            gpu_count=self.num_gpus,
            rent_usd_per_hour=floor if kind == "spot" else self.dph_base,
            biddable=kind == "spot",
            disk_usd_per_gb_hour=self.storage_cost / HOURS_PER_MONTH,
            download_usd_per_gb=self.inet_down_cost,
            upload_usd_per_gb=self.inet_up_cost,
            claims=(str(self.id),),
            host_id=None if self.machine_id is None else str(self.machine_id),
            vram_gb=self.gpu_ram and self.gpu_ram / 1024,
            cpus=self.cpu_cores_effective or self.cpu_cores,
            memory_gb=self.cpu_ram and self.cpu_ram / 1000,
            disk_gb=self.disk_space,
            country=country[1] if country else None,
            address=self.public_ipaddr and f"{self.public_ipaddr}:{port}",
            download_mbps=self.inet_down,
            upload_mbps=self.inet_up,
            cuda=self.cuda_max_good,
            compute_capability=self.compute_cap and self.compute_cap / 100,
            cpu_arch=ARCHITECTURES.get(self.cpu_arch),
            dlperf=self.dlperf,
            reliability=self.reliability2 if self.reliability is None else self.reliability,
            verification=self.verification,
            udp=True,
            max_duration_s=self.duration,
            pulls_image=True,
            takes_image_login=True,
        )


class Binding(BaseModel):
    port: int = Field(alias="HostPort")


class Instance(BaseModel):
    id: int
    label: str | None = None
    actual_status: str | None = None
    cur_state: str | None = None
    intended_status: str | None = None
    next_state: str | None = None
    status_msg: str | None = None
    is_bid: bool | None = None
    dph_base: Amount | None = None
    dph_total: Amount | None = None
    min_bid: Amount | None = None
    start_date: float | None = None
    image_uuid: str | None = None
    public_ipaddr: Hostname = None
    ports: dict[str, list[Binding] | None] | None = None
    ssh_host: Hostname = None
    ssh_port: int | None = None

    def machine(self, detail: str) -> Machine:
        state, billing = self.condition()
        ports = {name: bound[0].port for name, bound in (self.ports or {}).items() if bound}
        address = self.public_ipaddr
        lacks_image = state == "failed" and NO_SUCH_IMAGE.search(self.status_msg or "")
        return Machine(
            id=str(self.id),
            state=state,
            billing=billing,
            label=self.label,
            access=self._access(ports.get("22/tcp")) if state == "running" else None,
            usd_per_hour=self.dph_total,
            ports={name: f"{address}:{port}" for name, port in ports.items() if address},
            detail=detail,
            stop_cause=StopCause.JOB_FAULT if lacks_image else None,
            created_at=self.start_date,
            image=self.image_uuid,
        )

    def condition(self) -> tuple[State, Billing]:
        status = self.actual_status
        starting = status in (None, "created", "loading")
        exited = status in ("stopped", "exited")
        halted = self.cur_state == self.intended_status == self.next_state == "stopped"
        if starting and CANNOT_START.search((self.status_msg or "")[:4000]):
            return "failed", "disk"
        # Nobody outbids an on-demand instance, so its host could not start it or keep it up.
        broken = (starting and halted) or (exited and self.intended_status == "running")
        if broken and self.is_bid is False:
            return "failed", "disk"
        if exited:
            return "stopped", "disk"
        if halted:
            return "stopped", "disk" if starting else "full"
        if starting:
            return "booting", "disk"
        # A host that is away, frozen or rebooting may come back with the job: SSH will tell.
        return "running", "none" if status == "offline" else "full"

    def _access(self, direct_port: int | None) -> Access | None:
        for host, port in ((self.public_ipaddr, direct_port), (self.ssh_host, self.ssh_port)):
            if host and port:
                return Access(ssh=SshTarget(host=host, port=port, user="root"), in_image=True)
        return None


class Search(BaseModel):
    offers: list[Any]


class GpuNames(BaseModel):
    gpu_names: list[str | None]


class OneInstance(BaseModel):
    instances: Instance | None


class InstancePage(BaseModel):
    instances: list[Instance]
    next_token: str | None = None


class Charge(BaseModel):
    source: str
    amount: Amount


class ChargePage(BaseModel):
    results: list[Charge]
    next_token: str | None = None


class Key(BaseModel):
    public_key: str | None = None
    key: str | None = None  # the spec's name for it
    deleted_at: Any = None


class Keys(BaseModel):
    keys: list[Key]


class User(BaseModel):
    credit: Decimal
    is_team: bool | None = None


class Outcome(BaseModel):
    success: bool | None = None
    error: str | None = None
    msg: str | None = None
    new_contract: int | None = None
