"""What a worker and an agent tell each other, as JSON."""

from dataclasses import dataclass, field, fields
from typing import Any

from gpusched.artifacts.progress import Progress

# An order's uploads are numbered objects, called parts, and each has its own signed URL.
OUTPUT_PARTS = 256  # the first numbers, so that checkpoints cannot use them up
CHECKPOINT_PARTS = 1024
LARGEST_PART_BYTES = 5 * 10**9
# The log's pieces begin at these offsets. Only the last piece is ever uploaded again.
LOG_STARTS = [round(10**6 * (1.25**number - 1)) for number in range(48)]


@dataclass(frozen=True)
class Urls:
    """Each allows one object to be written, and nothing to be read."""

    record: str
    result: str
    log: list[str]
    parts: list[str]
    metrics: str = ""


@dataclass(frozen=True)
class Uploads:
    """What to upload, and when."""

    outputs: list[Any]  # of run.Output
    checkpoint: str | None
    checkpoint_marker: str | None
    restored: list[Any]  # the entries of the checkpoint that the job began with
    checkpoint_every_s: float
    checkpoint_retry_s: float
    checkpoint_quiet_s: float
    heartbeat_s: float
    limit_s: float | None
    wind_down_s: float
    dead_man_grace_s: float
    max_bytes: int
    max_log_bytes: int
    is_last_try: bool  # so the outputs are wanted even if the command fails
    keeps_on_failure: bool
    linger_s: float = 0  # after delivering, so that a worker can give the machine to another job


@dataclass(frozen=True)
class Instructions:
    """Sent with each of the worker's polls."""

    adopted: int = 0  # the last checkpoint that the worker has moved into the store
    log_offset: int = 0  # how much of the log it has stored
    save_now: bool = False
    skip_outputs: bool = False  # of a stopped command, since the job goes on elsewhere


def check_numbers(message: Any) -> None:
    for each in fields(message):
        value = getattr(message, each.name)
        if isinstance(value, int | float) and not 0 <= value < 10**13:
            raise ValueError(f"{each.name} is out of range")


@dataclass(frozen=True)
class Save:
    name: str
    sequence: int  # of the first checkpoint that held it
    ran_s: float  # how long the command had run when it wrote this
    is_certain: bool
    is_first_file: bool
    has_other_outputs: bool

    def __post_init__(self) -> None:
        check_numbers(self)


@dataclass
class Record:
    """All that has been uploaded. It is stored as `record` meanwhile, and as `result` at the end.

    A checkpoint's parts stay as they are until the record names the second checkpoint after it.
    """

    sequence: int = 0
    checkpoint: int | None = None  # the part that holds its manifest
    save: Save | None = None
    moved_bytes: int = 0  # for that checkpoint
    problem: str | None = None  # why the job's newest work is not in it
    refused: list[str] = field(default_factory=list)
    outputs: int | None = None  # likewise a manifest
    has_looked_for_outputs: bool = False
    outputs_problem: str | None = None
    outputs_refused: list[str] = field(default_factory=list)
    exit: str = ""  # the runner's record
    elapsed_s: float = 0
    activity: str = ""  # the runner's
    log_bytes: int = 0
    metrics_bytes: int = 0  # the file's size when its end was last uploaded
    sent: int = 0
    received: int = 0

    def __post_init__(self) -> None:
        check_numbers(self)


@dataclass
class Status:
    """The agent's state, which a worker reads over SSH."""

    is_downloading: bool = True
    is_uploading: bool = False  # or will be, once the command runs
    download_mbps: float = 0
    download_error: str | None = None
    progress: Progress | None = None
    error: str | None = None  # of the last request, if it failed
    is_denied: bool = False
    failing_s: float = 0
    has_saved_now: bool = False
    record: Record = field(default_factory=Record)

    def __post_init__(self) -> None:
        for message in filter(None, (self, self.progress)):
            check_numbers(message)
