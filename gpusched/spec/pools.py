"""The machines that a user already has, as written under `[pools.NAME]` in config.toml."""

import re
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from gpusched.errors import InputError

MAX_SLOTS = 1000
FOLDER = ".gpusched"
_DEVICE = re.compile(r"0|[1-9][0-9]{0,3}|(GPU|MIG)-[0-9A-Za-z/-]{1,80}")


def slot_devices(slot: str) -> list[str]:
    """The GPUs of one slot: "0,1" has two, and "" has none."""
    devices = slot.split(",") if slot else []
    if not all(map(_DEVICE.fullmatch, devices)) or len(set(devices)) < len(devices):
        raise InputError(
            f"{slot[:80]!r} is not a GPU slot: write an index or a UUID, such as 0, "
            "or several different ones joined by commas, such as 0,1"
        )
    return devices


def _shaped(pattern: str, mend: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not {mend}")
        return text

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_NAME = r"\w[\w.@-]*"
_HOST = r"\w[\w.:-]*"
Line = Annotated[str, _shaped(r"[^\x00-\x1f\x7f]{1,1000}", "one line of text")]
Lines = Annotated[tuple[Line, ...], BeforeValidator(_as_list)]
HostName = Annotated[str, _shaped(_HOST, "a host name; give user and port as their own keys")]
UserName = Annotated[str, _shaped(_NAME, "a user name")]
Jump = Annotated[str, _shaped(rf"({_NAME}@)?({_HOST}|\[{_HOST}\](:\d+)?)", "[user@]host[:port]")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Login(BaseModel):
    """How to reach a host. What is left out comes from the user's own ssh config."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    user: UserName | None = None
    port: int | None = Field(None, ge=1, le=65535)
    key_file: Line | None = None
    jump: Jump | None = None
    ssh_config: Line | None = None


class _Pool(Login):
    folder: Line = FOLDER  # holds one folder per order; relative to the home over there
    clean_up: bool = False
    conda_env: Line | None = None
    venv: Line | None = None
    gpu: Line | None = None
    vram_gb: Positive | None = None
    usd_per_hour: Decimal = Field(Decimal(0), ge=0)  # for each slot

    @field_validator("folder")
    @classmethod
    def _without_tilde(cls, folder: str) -> str:
        return str(PurePosixPath(re.sub(r"^~(/+|$)", "", folder)))

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        if self.conda_env and self.venv:
            raise ValueError("give conda_env or venv, not both")
        return self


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
    slots: Slots | None = None
    gpu: Line | None = None
    vram_gb: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"host": value} if isinstance(value, str) else value


class SshPool(_Pool):
    type: Literal["ssh"] = "ssh"
    hosts: Annotated[tuple[SshHost, ...], BeforeValidator(_as_list), Field(min_length=1)]
    slots: Slots = ("0",)

    @model_validator(mode="after")
    def _distinct_hosts(self) -> Self:
        if len({(host.host, host.port or self.port) for host in self.hosts}) < len(self.hosts):
            raise ValueError("a host is listed twice: list it once, with more slots")
        return self


class ClusterPool(_Pool):
    """A job's own `[cluster]` fields win over the fields of the same name here."""

    host: HostName | None = None  # the login node; None where the workers can submit themselves
    slots: int = Field(10, ge=1, le=MAX_SLOTS)  # how many of our jobs may be submitted at once
    modules: Lines = ()
    account: Line | None = None
    gpu_resource: Line = "gpu"
    gpu_type: Line | None = None  # in the cluster's own spelling
    include_nodes: Lines = ()
    exclude_nodes: Lines = ()
    options: Lines = ()  # more arguments for sbatch or qsub, one word each

    @model_validator(mode="after")
    def _login_needs_host(self) -> Self:
        if self.host is None and (given := [k for k in Login.model_fields if getattr(self, k)]):
            raise ValueError(f"{given[0]} needs host, the name of the login node")
        return self


class SlurmPool(ClusterPool):
    type: Literal["slurm"] = "slurm"
    folder: Annotated[Line, _shaped(r"[^\\]*", "a path for Slurm: leave out \\")] = FOLDER
    partition: Lines = ()


class GridEnginePool(ClusterPool):
    type: Literal["sge"] = "sge"
    folder: Annotated[Line, _shaped(r"[^$]*", "a path for Grid Engine: leave out $")] = FOLDER
    queue: Lines = ()
    parallel_environment: Line = "smp"  # asked for when a job needs more than one core
    memory_resource: Line | None = None  # counted per core; by default h_vmem, or mem_free on GPUs
    gpu_type_resource: Line = "gputype"


Pool = Annotated[SshPool | SlurmPool | GridEnginePool, Field(discriminator="type")]
