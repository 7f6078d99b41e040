"""The machines that a user already has, as written under `[pools.NAME]` in config.toml."""

import re
from decimal import Decimal
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Self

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


def matching(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not {remedy}")
        return text

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_NAME = r"\w[\w.@-]*"
_HOST = r"\w[\w.:-]*"
Line = Annotated[str, matching(r"[^\x00-\x1f\x7f]{1,1000}", "one line of text")]
Lines = Annotated[tuple[Line, ...], BeforeValidator(as_list)]
HostName = Annotated[str, matching(_HOST, "a host name; give user and port as their own keys")]
UserName = Annotated[str, matching(_NAME, "a user name")]
Jump = Annotated[str, matching(rf"({_NAME}@)?({_HOST}|\[{_HOST}\](:\d+)?)", "[user@]host[:port]")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class PoolConfig(BaseModel):
    """The table `[pools.NAME]`. A subclass declares `type: Literal["acme"] = "acme"`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    if TYPE_CHECKING:  # a real field would come first, and so change private pools' digests
        type: str

    def key_files(self) -> list[str | None]:
        """The paths of credentials, whose contents must never be uploaded as a job's inputs."""
        return []


class Login(BaseModel):
    """How to reach a host. What is left out comes from the user's own ssh config."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    user: UserName | None = None
    port: int | None = Field(None, ge=1, le=65535)
    key_file: Line | None = None
    jump: Jump | None = None
    ssh_config: Line | None = None


class ShellPool(Login, PoolConfig):
    """A pool that is driven through a shell."""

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

    def key_files(self) -> list[str | None]:
        return [self.key_file]


class ClusterPool(ShellPool):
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
