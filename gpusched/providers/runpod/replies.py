"""The parts of Runpod's replies that we read."""

from decimal import Decimal
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Catalog(Reply):
    gpus: list[Any]


class DataCentre(Reply):
    id: str
    availability: str


class CudaVersion(Reply):
    version: float
    available: bool


class GpuType(Reply):
    id: str
    memory: float
    secure: bool
    community: bool
    price: dict[str, Decimal | None]
    max_count: dict[str, int]
    availability: str
    data_centers: list[DataCentre] = Field(default_factory=list)
    cuda_versions: list[CudaVersion] = Field(default_factory=list)


class Volume(Reply):
    id: str
    name: str
    data_center: str


class Login(Reply):
    id: str = Field(min_length=1)
    name: str


class Logins(Reply):
    registries: list[Login]


class Endpoint(Reply):
    host: str
    port: int
    username: str


class Ssh(Reply):
    direct: Endpoint | None = None


class Port(Reply):
    private: int | None = None
    public: int | None = None
    type: str = "tcp"
    ip: str | None = None


class Runtime(Reply):
    ports: list[Port] | None = None


class Pod(Reply):
    id: str = Field(min_length=1)
    name: str
    status: str
    cost: Decimal | None = None
    disk: int | None = None
    mounts: dict[str, Any] | None = None
    data_center_id: str | None = None
    ssh: Ssh | None = None
    runtime: Runtime | None = None
    created_at: AwareDatetime | None = None


class Pagination(Reply):
    has_next_page: bool = False
    next_cursor: str | None = None


class Page(Reply):
    pagination: Pagination | None = None


class Pods(Page):
    pods: list[Pod]


class Volumes(Page):
    network_volumes: list[Volume]


class Balance(Reply):
    balance_amount: Decimal | None = None


class Charge(Reply):
    pod_id: str
    total_amount: Decimal


class Charges(Reply):
    records: list[Charge]
