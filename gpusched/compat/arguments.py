"""mle-scheduler's dictionaries, checked. A key that would have no effect is refused by name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.pools import HostName, UserName
from gpusched.spec.units import shown


def _seconds(text: object) -> int:
    parts = re.fullmatch(r"(\d{1,4}):(\d{1,4}):(\d{1,4})", str(text), re.ASCII)
    if not parts:
        raise InputError(f"write days, hours and minutes as dd:hh:mm, not {shown(text)}")
    days, hours, minutes = map(int, parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60


Positive = Annotated[int, Field(gt=0)]


class _Keys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Arguments(_Keys):
    job_name: Annotated[f.Line, Field(max_length=150)] | None = None
    extra_cmd_line_input: dict[str, Any] = {}
    time_between_launch: f.Seconds = 0


class OwnMachineArguments(Arguments):
    env_name: f.Line | None = None
    use_conda_venv: bool | None = None
    use_venv_venv: bool | None = None

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        if self.use_conda_venv and self.use_venv_venv:
            raise InputError("use_conda_venv and use_venv_venv: only one may be True")
        if (self.use_conda_venv or self.use_venv_venv) and not self.env_name:
            raise InputError("env_name: is required, to say which environment")
        if self.env_name and self.use_conda_venv is None and self.use_venv_venv is None:
            raise InputError("env_name: needs use_conda_venv or use_venv_venv")
        return self

    @property
    def activation(self) -> dict[str, str | None]:
        """As fields of a job's `[cluster]`."""
        if self.use_conda_venv:
            return {"conda_env": self.env_name}
        return {"venv": self.env_name} if self.use_venv_venv else {}


class LocalArguments(OwnMachineArguments):
    num_gpus: f.Count = 0


class _Needs(_Keys):
    num_logical_cores: Positive
    num_gpus: f.Count = 0
    gpu_type: f.Line | None = None


class ClusterArguments(OwnMachineArguments, _Needs):
    memory_per_job: Positive | None = None
    time_per_job: Annotated[Positive, BeforeValidator(_seconds)] | None = None


class SlurmArguments(ClusterArguments):
    partition: f.Words
    modules_to_load: f.Words = ()
    memory_per_cpu: f.Line | None = None


class GridEngineArguments(ClusterArguments):
    queue: f.Words
    gpu_prefix: f.Line = "gpu"
    include_nodes: f.Words = ()
    exclude_nodes: f.Words = ()


class CloudArguments(Arguments, _Needs):
    use_tpus: bool = False
    extra_install_fname: f.Filled | None = None

    @model_validator(mode="after")
    def _no_tpus(self) -> Self:
        if self.use_tpus:
            raise InputError("use_tpus: TPUs are not supported; ask for num_gpus")
        return self


class _RemoteFolder(_Keys):
    remote_dir: Annotated[f.Line, Field(max_length=900)]
    start_up_copy_dir: bool = False
    clean_up_remote_dir: bool = False


class SshSettings(_RemoteFolder):
    user_name: UserName
    pkey_path: f.Line | None = None
    main_server: HostName
    jump_server: Annotated[HostName | None, BeforeValidator(lambda host: host or None)] = None
    ssh_port: int = Field(22, ge=1, le=65535)


class CloudSettings(_RemoteFolder):
    project_name: f.Line
    bucket_name: f.Line


Keys = TypeVar("Keys", bound=_Keys)


def read(model: type[Keys], argument: str, given: Mapping[str, Any] | None) -> Keys:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{argument}: give a dict, not {shown(given)}")
    try:
        return model.model_validate(given or {})
    except ValidationError as invalid:
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    problem = {
        "extra_forbidden": f"is not supported here; the keys are {', '.join(model.model_fields)}",
        "missing": "is required",
    }.get(first["type"], first["msg"].removeprefix("Value error, "))
    raise InputError(": ".join([argument, *map(str, first["loc"][:1]), problem]))
