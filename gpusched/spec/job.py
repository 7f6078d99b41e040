"""A job's fields and defaults. Its JSON dump is the stored form, and must always load again."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.sweep import check_sweep
from gpusched.spec.sweep_values import Sweep
from gpusched.spec.units import parse_moment
from gpusched.wording import metric_of

DEFAULT_IMAGE = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime"
HOST_IMAGE = "host"  # a virtual machine's own system, without a container
MAX_METRICS = 32
MAX_NODES = 64


@dataclass(frozen=True)
class PathRule:
    """A file or folder to copy, where it lands, and gitignore patterns to leave out."""

    src: f.Filled
    dst: f.Landing | None = None
    exclude: f.Patterns = ()
    job: f.Line | None = None  # `src` is then among the outputs of that job, group or stage
    best: bool = False  # of a sweep's runs, only the best

    @property
    def is_export(self) -> bool:
        """Whether `dst` is a bucket's URL."""
        return "://" in (self.dst or "")


def _rules(value: object) -> list[Any]:
    return [
        item if isinstance(item, Mapping | PathRule) else {"src": item} for item in f.listed(value)
    ]


def _from_inside(rule: PathRule) -> PathRule:
    if rule.job or rule.best:
        raise InputError(f"{'job' if rule.job else 'best'} is for an entry of inputs")
    return PathRule(f.inside(rule.src), rule.dst, rule.exclude)


def _to_inside(rule: PathRule) -> PathRule:
    if rule.best and not rule.job:
        raise InputError("best needs job, the sweep whose best run it takes")
    src = f.inside(rule.src) if rule.job else rule.src
    return PathRule(src, rule.dst and f.inside(rule.dst), rule.exclude, rule.job, rule.best)


Inputs = Annotated[
    f.Several[Annotated[PathRule, AfterValidator(_to_inside)]], BeforeValidator(_rules)
]
Outputs = Annotated[
    f.Several[Annotated[PathRule, AfterValidator(_from_inside)]], BeforeValidator(_rules)
]


class _Table(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        return f.respelled(given) if isinstance(given, str | list | Mapping) else given


class Cluster(_Table):
    partition: f.Joined | None = None
    queue: f.Joined | None = None
    modules: f.Words = ()
    account: f.Line | None = None
    gpu_resource: f.Line | None = None
    include_nodes: f.Words = ()
    exclude_nodes: f.Words = ()
    conda_env: f.Line | None = None
    venv: f.Line | None = None
    options: f.Arguments = ()


class Placement(_Table):
    objective: Annotated[Literal["auto", "cost", "time", "latency"], f.AsChoice] = "auto"
    profile: Annotated[Literal["batch", "interactive"], f.AsChoice] = "batch"

    compute_s: f.Period | None = None
    compute_s_by_gpu: Annotated[dict[f.Line, f.Period], f.AsShortPairs] = {}
    setup_s: f.Seconds = 0
    setup_download_gb: f.Gigabytes = 0
    image_size_gb: f.Gigabytes | None = None
    upload_gb: f.Gigabytes | None = None
    download_gb: f.Gigabytes = 0

    transfer_efficiency: Annotated[f.Fraction, Field(ge=0.001)] = 0.5
    client_upload_mbps: f.Speed | None = None
    client_download_mbps: f.Speed | None = None
    fallback_mbps: f.Speed = 100

    min_host_download_mbps: f.Mbps | None = None
    min_host_upload_mbps: f.Mbps | None = None
    min_cuda: f.Amount | None = None
    min_compute_capability: Annotated[f.Amount, Field(lt=50)] | None = None
    min_dlperf: f.Amount | None = None
    min_reliability: f.Fraction | None = None
    require_verified: bool = False

    blocked_countries: f.Countries = ()
    blocked_hosts: f.Words = ()
    drop_cheapest_fraction: Annotated[f.Fraction, Field(lt=1)] = 0
    distinct_hosts: bool = True

    probe_gpu: bool = True
    probe_transfer_mb: Annotated[f.Amount, Field(le=64)] | None = None
    probe_timeout_s: Annotated[f.Period, Field(le=300)] = 120
    min_measured_upload_mbps: f.Mbps | None = None
    min_measured_download_mbps: f.Mbps | None = None

    preferred_countries: f.Countries = ()
    near_latitude: Annotated[f.Number, Field(ge=-90, le=90)] | None = None
    near_longitude: Annotated[f.Number, Field(ge=-180, le=180)] | None = None
    max_distance_km: f.Amount | None = None
    probe_rtt: bool | None = None
    max_rtt_ms: f.Milliseconds | None = None
    latency_target: f.Line = "here"
    measured_rtt_ms_by_machine: Annotated[dict[f.Line, f.Milliseconds], f.AsShortPairs] = {}

    @property
    def by_latency(self) -> bool:
        return self.objective == "latency" or self.profile == "interactive"

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.near_latitude is None) != (self.near_longitude is None):
            raise InputError("give both near_latitude and near_longitude, or neither")
        if self.max_distance_km is not None and self.near_latitude is None:
            raise InputError("max_distance_km needs near_latitude and near_longitude")
        if self.profile == "interactive" and self.objective not in ("auto", "latency"):
            raise InputError("profile interactive ranks by latency; leave objective out")
        floors = self.min_measured_upload_mbps or self.min_measured_download_mbps
        if floors and self.probe_transfer_mb == 0:
            raise InputError("a min_measured speed needs the probe; leave probe_transfer_mb out")
        return self


class JobSpec(_Table):
    name: Annotated[f.Filled, Field(max_length=200)] | None = None
    command: f.Command
    setup: f.Script | None = None
    image: f.Line = DEFAULT_IMAGE
    image_login: f.Identifier | None = None
    written_for: Annotated[Literal["skypilot", "dstack", "slurm"], f.AsChoice] | None = None

    gpu: f.Names = ()
    gpu_count: Annotated[f.Count, Field(le=4096)] = 1
    nodes: Annotated[f.Count, Field(ge=1, le=MAX_NODES)] = 1
    min_vram_gb: f.Gigabytes | None = None
    disk_gb: Annotated[f.Gigabytes, Field(gt=0)] = 20
    cpus: f.Amount | None = None
    memory_gb: f.Gigabytes | None = None

    max_price: f.Rate | None = None
    max_price_per_gpu: f.Rate | None = None
    max_cost: f.Total | None = None
    max_runtime: f.Period | None = None
    max_idle: f.Period | None = None
    deadline: Annotated[float, BeforeValidator(parse_moment)] | None = None
    priority: Annotated[Literal["low", "normal", "high", "urgent"], f.AsChoice] = "normal"

    volume: f.Line | None = None
    providers: f.Words = ()
    regions: f.Countries = ()
    ports: f.Ports = ()

    inputs: Inputs = ()
    outputs: Outputs = ()
    mounts: Annotated[dict[f.OutsidePath, f.InsidePath], f.AsPairs, Field(max_length=100)] = {}
    checkpoint: f.InsidePath | None = None
    checkpoint_every: f.Period = 600
    checkpoint_marker: f.InsidePath | None = None
    kind: Annotated[Literal["any", "spot", "on-demand"], f.AsChoice] = Field(
        default_factory=lambda job: "any" if job.get("checkpoint") else "on-demand"
    )
    retries: Annotated[f.Count, Field(le=1000)] = 0
    keep_on_failure: f.Seconds = 0
    reuse: bool = True
    keep_warm: f.Seconds = 0
    unattended: Annotated[Literal["park", "end"], f.AsChoice] = "park"

    env: Annotated[dict[f.Identifier, f.Text], f.AsPairs] = Field(default={}, repr=False)
    secrets: f.Identifiers = ()
    after: f.Words = ()

    metrics: Annotated[f.Several[f.MetricName], f.AsNames, Field(max_length=MAX_METRICS)] = ()
    goal: f.Goal | None = None
    early_stop: bool = False

    sweep: Sweep = {}
    sweep_samples: Annotated[f.Count, Field(ge=1)] | None = None
    sweep_seed: f.Count = 0
    max_running: Annotated[f.Count, Field(ge=1)] | None = None
    group_max_cost: f.Total | None = None

    cluster: Cluster = Field(default_factory=Cluster)
    placement: Placement = Field(default_factory=Placement)

    @property
    def exports(self) -> list[PathRule]:
        return [rule for rule in self.outputs if rule.is_export]

    @property
    def own_inputs(self) -> list[PathRule]:
        """The files and URLs that are recorded at submission."""
        return [rule for rule in self.inputs if not rule.job]

    @property
    def job_inputs(self) -> list[PathRule]:
        return [rule for rule in self.inputs if rule.job]

    @property
    def goal_metric(self) -> str | None:
        return metric_of(self.goal) or None

    @property
    def goal_sign(self) -> int:
        """A value of the goal times this is a score, of which the lowest is the best."""
        return -1 if (self.goal or "").startswith("max") else 1

    @property
    def logged_metrics(self) -> tuple[str, ...]:
        """The names to look for in the log, the goal's first."""
        return tuple(dict.fromkeys(filter(None, (self.goal_metric, *self.metrics))))

    @property
    def price_limit(self) -> Decimal | None:
        """The most that its machine may cost an hour. None means that nothing is rented."""
        if self.max_price_per_gpu is None:
            return self.max_price
        by_gpus = self.max_price_per_gpu * self.gpu_count
        return by_gpus if self.max_price is None else min(self.max_price, by_gpus)

    @property
    def needs_slurm(self) -> bool:
        """Whether its script expects srun to start several tasks."""
        counts = [each for each in self.cluster.options if each.startswith("--ntasks=")]
        return self.written_for == "slurm" and counts[-1:] not in ([], ["--ntasks=1"])

    @property
    def shares_machines(self) -> bool:
        return self.max_price_per_gpu is not None and self.reuse

    @property
    def jobs(self) -> int:
        """How many jobs these needs are for."""
        return 1

    def packed(self, jobs: int) -> "JobSpec":
        """The needs and the price limit of a machine on which so many such jobs run at once."""
        if jobs == 1:
            return self
        added_up = ("gpu_count", "disk_gb", "cpus", "memory_gb")
        fields = dict(self) | {
            name: (one := getattr(self, name)) and one * jobs for name in added_up
        }
        return _Packed.model_construct(self.model_fields_set, **fields, count=jobs)

    @model_serializer(mode="wrap")
    def _keep_named_image(
        self, dump: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        """Naming the default image is not the same as naming none, on virtual machines."""
        fields = dump(self)
        if info.exclude_defaults and "image" in self.model_fields_set:
            fields["image"] = self.image
        return fields

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.volume and not self.providers:
            object.__setattr__(self, "providers", ("runpod",))
        if self.volume and self.providers != ("runpod",):
            raise InputError("volume: is a Runpod network volume; leave providers out")
        if self.mounts:  # the next job would find the links
            object.__setattr__(self, "reuse", False)
        if self.nodes > 1:
            self._check_several_nodes()
            object.__setattr__(self, "reuse", False)
        if self.checkpoint_marker and not self.checkpoint:
            raise InputError("checkpoint_marker: needs checkpoint, the folder that holds it")
        if self.gpu and self.gpu_count == 0:
            raise InputError("gpu_count: is 0 though gpu is named; leave one of them out")
        if self.max_price_per_gpu is not None and self.gpu_count == 0:
            raise InputError("max_price_per_gpu: needs a GPU, and gpu_count is 0; use max_price")
        if self.keep_warm and not self.reuse:
            raise InputError("keep_warm: keeps a machine for reuse, and reuse is false")
        if both := sorted(set(self.env) & set(self.secrets)):
            raise InputError(f"secrets: {both[0]} is in env too; keep one")
        if self.regions and set(self.regions) <= set(self.placement.blocked_countries):
            raise InputError("regions: all are in placement.blocked_countries; unblock one")
        if self.early_stop and not self.goal:
            raise InputError('early_stop: needs a goal to judge runs by, such as "min loss"')
        if self.sweep:
            check_sweep(self)
        return self

    def _check_several_nodes(self) -> None:
        if self.keep_warm:
            raise InputError("keep_warm: the machines of a job with several nodes are not reused")
        if self.deadline is not None:
            raise InputError("deadline: works only on one node; use priority and max_runtime")
        if self.needs_slurm:
            raise InputError("nodes: the script starts its own tasks; set #SBATCH --nodes instead")
        port = self.env.get("MASTER_PORT", "1")
        if not (port.isascii() and port.isdecimal() and 0 < int(port[:6]) < 65535 - self.nodes):
            raise InputError("env: MASTER_PORT must be a port number, with one more free per node")


class _Packed(JobSpec):
    count: int

    @property
    def jobs(self) -> int:
        return self.count
