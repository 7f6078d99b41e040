"""What the HTTP API's clients and its server agree on: levels, limits and the requests' types."""

import posixpath
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpusched.errors import InputError
from gpusched.spec import fields as f
from gpusched.spec.parse import describe
from gpusched.spec.source import Source
from gpusched.spec.sweep_values import MAX_JOBS
from gpusched.spec.units import parse_money, shown

PREFIX = "/api/v1"
# LEVEL rises when a route or a field is added. Each side works with peers from OLDEST_LEVEL on.
LEVEL = OLDEST_LEVEL = 1
LEVELS_HEADER, RELEASE_HEADER = "Gpusched-Levels", "Gpusched-Release"
BYTES_HEADER = "Gpusched-Content-Bytes"  # the size of the files in an archive

MOST_REQUEST_BYTES = 1 << 20
MOST_JOB_REQUEST_BYTES = 64 << 20  # with a list of files
PART_BYTES, MOST_PART_BYTES, MOST_PARTS = 16 << 20, 64 << 20, 9000
MOST_FILES = 200_000
LONGEST_LOG_WAIT_S = 25

# The first byte of each message in a shell's WebSocket.
STDIN, STDOUT, STDERR, EXIT, RESIZE = range(5)


def _path(path: str) -> str:
    """Any name that a file system could give is allowed, even one that is not UTF-8."""
    is_normal = path == posixpath.normpath(_file_name(path)) != "."
    if not is_normal or path.partition("/")[0] in ("", ".."):
        raise InputError(f"{shown(path)} is not a path inside the work folder")
    return path


def _file_name(name: str) -> str:
    if len(name) > 4096 or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise InputError(f"{shown(name)} cannot be the name of a file")
    return name


Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
BlobName = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]
Size = Annotated[int, Field(ge=0, le=1 << 50)]
_Cells = Annotated[int, Field(ge=0, lt=1 << 16)]
TerminalSize = tuple[_Cells, _Cells]  # rows and columns
Fields = dict[str, Any]
Budget = Annotated[
    Decimal, BeforeValidator(lambda value: parse_money(value, hourly=False)), Field(le=10**9)
]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


Model = TypeVar("Model", bound=Request)


def parse(model: type[Model], given: Mapping[str, Any]) -> Model:
    """Raises InputError, which names the field."""
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        raise InputError(describe(invalid.errors()[0])) from None


class File(Request):
    """A file, folder or link among a job's inputs."""

    path: Annotated[str, AfterValidator(_path)]
    kind: Literal["file", "folder", "link"] = "file"
    size: Size = 0
    executable: bool = False
    target: Annotated[str, AfterValidator(_file_name)] = Field("", description="Of a link")
    blob: BlobName | None = Field(None, description="Holds its contents, unless it is empty")
    offset: Size = Field(0, description="Where in the blob")
    version: str = Field("", pattern="^[0-9a-f]{0,64}$", description="The start of its SHA-256")


class Inputs(Request):
    """The files from the sender's own computer, for the stages or the jobs that are named."""

    of: list[f.Text] = Field([""], description="A job without stages is the empty name")
    files: list[File] = Field(max_length=MOST_FILES, fail_fast=True)


class Run(Request):
    """One job of a group whose commands the sender has made."""

    name: Annotated[f.Filled, Field(max_length=1000)]
    command: f.Command
    subfolder: f.InsidePath
    params: dict[f.Text, f.Text] = {}


class AddJob(Request):
    job: Fields = Field(description="The fields of a job file", examples=[{"command": "true"}])
    inputs: list[Inputs] = []
    runs: list[Run] | None = Field(None, min_length=1, max_length=MAX_JOBS, fail_fast=True)
    task_id: f.Line | None = Field(None, description="The job's id; a repeat adds nothing")
    source: Source | None = None
    needs_secrets: bool = Field(False, description="Refuse the job if one of them is missing")


class FindOffers(Request):
    job: Fields = Field(examples=[{"command": "true", "max_price": 0.5}])
    input_bytes: Size = Field(0, description="The size of the sender's own files")


class Retry(Request):
    max_price: f.Rate | None = None
    max_price_per_gpu: f.Rate | None = None
    max_cost: f.Total | None = None
    max_runtime: f.Period | None = None
    group_max_cost: f.Total | None = None
    setup: bool = False
    update: bool = False
    fields: dict[str, Fields] = Field({}, description="With update: new fields, by job id")
    inputs: list[Inputs] = []


class Part(Request):
    sha256: Digest
    size: int = Field(ge=1, le=MOST_PART_BYTES)


class Blob(Request):
    parts: list[Part] = Field(min_length=1, max_length=MOST_PARTS, fail_fast=True)


class AddAlert(Request):
    gpu: f.Text
    max_price: f.Rate | None
    gpu_count: f.Count = 1
    kind: f.Text = "any"


class SecretValue(Request):
    value: Annotated[f.Filled, Field(max_length=100_000)]


class UserChanges(Request):
    """What is left out stays as it is. Null takes a limit away."""

    admin: bool = False
    daily_budget_usd: Budget | None = None
    monthly_budget_usd: Budget | None = None
    max_machines: Annotated[f.Count, Field(le=10**6)] | None = None
    secrets: f.Identifiers = ()
    pools: f.Words = ()
    urls: f.Words = ()
    volumes: f.Words = ()


class AddToken(Request):
    expires: f.Period | None = Field(None, le=100 * 365 * 86400, description="Its lifetime")


class AddUser(UserChanges, AddToken):
    name: str


class OpenShell(Request):
    """The first message of a shell's WebSocket."""

    command: list[f.Text] = []
    terminal: str | None = Field(None, pattern=r"^[\w.+-]{1,100}$")  # the value of TERM
    size: TerminalSize = (24, 80)
