"""The types of what `Client` returns and `--json` prints. At run time they are plain dicts.

docs/json.md is generated from the descriptions here. Keys may be added, but never removed.
"""

from typing import Annotated, Any, NotRequired, TypeAlias, final

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

Counts: TypeAlias = Annotated[dict[str, int], "The number of jobs in each of the five statuses"]
Ports: TypeAlias = Annotated[dict[str, str], "The public address of each port, such as `22/tcp`"]


class QueuedJob(TypedDict):
    id: Annotated[str, "The job's id"]
    name: Annotated[str, "The given name, or the start of the command"]


class Limits(TypedDict):
    max_price: Annotated[float | None, "USD per hour for one machine"]
    max_price_per_gpu: Annotated[float | None, "USD per hour for each GPU in use"]
    max_cost: Annotated[float | None, "USD for each job"]
    group_max_cost: Annotated[float | None, "USD for the whole group"]
    max_runtime_s: Annotated[float | None, "How long each job may run"]


class Added(TypedDict):
    id: Annotated[str, "The job's id, or the group's for a sweep or a batch"]
    jobs: Annotated[list[QueuedJob], "Every job that was queued"]
    limits: NotRequired[Annotated[Limits, "The limits in force; absent with `resume`"]]
    warnings: NotRequired[Annotated[list[str], "Likely mistakes in the job; absent with `resume`"]]


class EstimatePart(TypedDict):
    name: Annotated[str, "The phase of the run, or the kind of charge"]
    seconds: Annotated[float, "The expected duration"]
    usd: Annotated[float, "The expected cost"]
    source: Annotated[str, "Where the figure comes from"]


class Estimate(TypedDict):
    score_usd: Annotated[float, "The whole-run score that offers are ranked by; lower is better"]
    parts: Annotated[list[EstimatePart], "The parts of the estimate that are not zero"]
    rtt_ms: NotRequired[Annotated[float | None, "The round-trip time, if the job asks about it"]]
    rtt_source: NotRequired[Annotated[str, "Where `rtt_ms` comes from"]]
    distance_km: NotRequired[Annotated[float | None, "The distance from the job's chosen point"]]


class OfferId(TypedDict):
    provider: Annotated[str, "The market or pool"]
    offer_id: Annotated[str, "The provider's id of the offer or slot"]
    kind: Annotated[str, "`spot` or `on-demand`"]


class Rival(OfferId):
    usd_per_hour: Annotated[float, "The machine's hourly rate"]
    score_usd: Annotated[float, "Its whole-run score"]


@final
class RentalPlacement(Estimate):
    launch_s: Annotated[float, "The expected time until the command starts"]
    compute_s: Annotated[float | None, "The expected run time of the command, if known"]
    shared_by: NotRequired[Annotated[int, "How many such jobs were to share the machine"]]
    admitted: Annotated[int, "How many offers met the job's requirements"]
    rivals: Annotated[list[Rival], "The next best offers"]


@final
class PoolPlacement(TypedDict):
    why: Annotated[str, "Why this slot was chosen"]


class NetworkProbe(TypedDict):
    upload_mbps: Annotated[float, "Mbit/s out of the machine"]
    download_mbps: Annotated[float, "Mbit/s into the machine"]
    bytes: Annotated[int, "The size of the test transfer in each direction"]
    rtt_ms: Annotated[float, "The round-trip time"]
    sha256: Annotated[str, "The digest of the transferred data"]


class Probe(TypedDict, total=False):
    machine: Annotated[dict[str, Any], "What the machine reported about its hardware"]
    network: Annotated[NetworkProbe, "The measured link between the worker and the machine"]
    trial: Annotated[dict[str, Any], "What `doctor --rent` observed"]


class Offer(OfferId):
    gpu: Annotated[str | None, "The GPU model, if known"]
    gpu_count: Annotated[int | None, "The number of GPUs, if known"]


class Cost(TypedDict):
    rent_usd: Annotated[float, "The cost of machine time"]
    disk_usd: Annotated[float, "The cost of disk space"]
    traffic_usd: Annotated[float, "The cost of network traffic"]
    fees_usd: Annotated[float, "One-off fees"]
    cost_usd: Annotated[float, "Rent, disk, traffic and fees together, as metered by gpusched"]
    billed_usd: Annotated[float | None, "What the provider has billed, if it has said"]
    boot_usd: Annotated[float, "The part of `cost_usd` until the machine was ready"]
    setup_usd: Annotated[float, "The part for sending the inputs and running `setup`"]
    compute_usd: Annotated[float, "The part while the command ran"]
    idle_usd: Annotated[float, "The part after that, for fetching results and waiting"]


class Order(Offer, Cost):
    id: Annotated[str, "The order's id"]
    machine_id: Annotated[str | None, "The provider's id of the machine, once there is one"]
    usd_per_hour: Annotated[float, "The machine's hourly rate"]
    step: Annotated[str | None, "The task that handles the order next; null once it is closed"]
    end_reason: Annotated[str | None, "Why it ended, such as `completed` or `preempted`"]
    end_detail: Annotated[str | None, "Why it ended, in words"]
    exit_code: Annotated[int | None, "The command's exit code on this machine"]
    created_at: Annotated[str, "When the offer was matched"]
    closed_at: Annotated[str | None, "When its machine was confirmed gone, or was handed on"]
    instance_id: Annotated[str, "gpusched's id of the machine, which other orders may share"]
    gpus: Annotated[list[int] | None, "Its own GPUs, if other jobs may run beside it"]
    node: Annotated[int, "Its rank among the job's nodes; 0 if there is only one"]
    held_s: Annotated[float, "How long it held the machine"]
    boot_s: Annotated[float, "The part of `held_s` that `boot_usd` is for"]
    setup_s: Annotated[float, "The part that `setup_usd` is for"]
    compute_s: Annotated[float, "The part that `compute_usd` is for"]
    idle_s: Annotated[float, "The part that `idle_usd` is for"]
    run_s: Annotated[float, "How long the job ran on it"]
    gpu_idle_s: Annotated[float | None, "The part of `held_s` with idle GPUs; null with no sample"]
    ports: Ports
    probe: Annotated[Probe | None, "What was measured before the job started"]
    placement: Annotated[RentalPlacement | PoolPlacement, "Why this offer was chosen"]


class Event(TypedDict):
    id: Annotated[str, "The event's id"]
    at: Annotated[str, "When it happened"]
    kind: Annotated[str, "Such as `queued`, `started`, `checkpoint` or `completed`"]
    message: Annotated[str, "What happened, in words"]
    job_id: Annotated[str | None, "The job that it is about, if any"]
    order_id: Annotated[str | None, "The order that it is about, if any"]


class Summary(TypedDict):
    id: Annotated[str, "The id of the job or group"]
    name: Annotated[str, "The given name, or the start of the command"]
    status: Annotated[str, "`pending`, `running`, `completed`, `failed` or `cancelled`"]
    reason: Annotated[
        str | None, "Why a job waits, where it runs or how it ended; a group's counts"
    ]
    owner: Annotated[str, "The user who added it, or `default`"]
    exit_code: Annotated[int | None, "The command's exit code; always null for a group"]
    cost_usd: Annotated[float, "The cost so far, over all orders"]


class Transfer(TypedDict):
    what: Annotated[str, "Such as `uploading the outputs`"]
    bytes: Annotated[int, "How much has been moved"]
    total_bytes: Annotated[int, "How much there is to move"]
    bytes_per_s: Annotated[float, "The mean speed so far"]
    seconds_left: Annotated[float | None, "At that speed; null while nothing has moved"]


class GpuUse(TypedDict):
    percent: Annotated[int, "How busy the GPUs were, on average, at the last sample"]
    memory_used_gb: Annotated[float, "Their used memory, added up"]
    memory_total_gb: Annotated[float, "All their memory"]
    at: Annotated[str, "When a worker read the sample"]


Values: TypeAlias = Annotated[
    dict[str, float | None], "The last value of each metric; null if it was not a finite number"
]
StoppedEarly: TypeAlias = Annotated[bool, "Whether `early_stop` ended it"]


class JobSummary(Summary):
    stopped_early: StoppedEarly
    gpu_use: Annotated[GpuUse | None, "Of a running job whose GPUs have been sampled"]
    group_id: Annotated[str | None, "The sweep or batch that the job belongs to"]
    created_at: Annotated[str, "When it was queued"]
    finished_at: Annotated[str | None, "When it ended"]
    log_file: Annotated[str | None, "The file that a batch's job writes its log to"]
    transfer: Annotated[Transfer | None, "The long transfer that is under way, if any"]


class Save(TypedDict):
    name: Annotated[str, "The file or folder in the checkpoint"]
    saved_at: Annotated[str, "When the job wrote it"]


@final
class JobDetails(JobSummary):
    spec: Annotated[dict[str, Any], "The fields that differ from defaults; only the names in `env`"]
    metrics: Values
    polled_at: Annotated[str | None, "When a worker last read the running job's log and state"]
    has_checkpoint: Annotated[bool, "Whether a checkpoint is stored"]
    last_save: Annotated[Save | None, "The newest save in the stored checkpoint"]
    work_at_risk_s: Annotated[float | None, "The run time that a preemption now would lose"]
    warnings: Annotated[list[str], "Problems that did not end the job"]
    ports: Ports
    orders: Annotated[list[Order], "One for each machine or slot that it was given, oldest first"]
    events: Annotated[list[Event], "Its history, oldest first"]


@final
class GroupDetails(Summary):
    max_cost_usd: Annotated[float | None, "The group's budget"]
    counts: Counts
    jobs: Annotated[list[JobSummary], "Its jobs"]
    orders: Annotated[list[Order], "Always empty; each job has its own"]
    warnings: Annotated[
        list[str], "Its running jobs that are idle, or whose checkpoints are overdue"
    ]


Details: TypeAlias = JobDetails | GroupDetails


class Run(TypedDict):
    id: Annotated[str, "The job's id"]
    name: Annotated[str, "Its name"]
    status: Annotated[str, "Its status"]
    stopped_early: StoppedEarly
    params: Annotated[dict[str, Any], "Its values in the sweep, as they were written"]
    metrics: Values
    cost_usd: Annotated[float, "Its cost so far"]


class Results(TypedDict):
    goal: Annotated[str | None, "Such as `min loss`"]
    best: Annotated[str | None, "The id of the best run so far, if there is a goal"]
    jobs: Annotated[list[Run], "Best first with a goal, and otherwise in the order of the queue"]


class Curve(TypedDict):
    job_id: Annotated[str, "The job that reported it"]
    name: Annotated[str, "The metric"]
    axis: Annotated[str, "What its steps count: `step`, `epoch` or `report`"]
    points: Annotated[list[tuple[float, float | None]], "Each step, and the value there"]


class Curves(TypedDict):
    curves: Annotated[list[Curve], "One for each job and metric"]


class Status(TypedDict):
    jobs: Annotated[list[JobSummary], "The newest jobs up to the limit, oldest first"]
    counts: Counts
    own_counts: NotRequired[Annotated[dict[str, int], "The same for a member's own jobs"]]
    notes: Annotated[list[str], "Problems with the installation, the most serious first"]


class Waited(TypedDict):
    jobs: Annotated[list[Details], "One for each id that was given"]


class Log(TypedDict):
    log: Annotated[str, "The log of all attempts"]


class Fetched(TypedDict):
    folder: Annotated[str, "The absolute path of the destination"]
    files: Annotated[list[str], "The absolute paths of the files that were written"]
    notes: Annotated[list[str], "Which save was fetched, or that the job is still running"]


class Cancelled(TypedDict):
    cancelled: Annotated[list[str], "The ids of the jobs that were cancelled or asked to stop"]


class Retried(TypedDict):
    retried: Annotated[list[str], "The ids of the jobs that were queued again"]
    notes: Annotated[list[str], "Such as that your files differ from the stored inputs"]


class Machine(Offer):
    id: Annotated[str, "gpusched's id of the machine"]
    machine_id: Annotated[str | None, "The provider's id of it, once there is one"]
    state: Annotated[str, "`starting`, `busy`, `idle`, `parked` or `ending`"]
    usd_per_hour: Annotated[float, "What it costs now"]
    cost_usd: Annotated[float, "What it has cost so far, for all its jobs"]
    created_at: Annotated[str, "When its offer was matched"]
    jobs: Annotated[list[str], "The ids of the jobs on it"]
    gpus_in_use: Annotated[int, "How many of its GPUs those jobs have"]
    gpu_use: Annotated[GpuUse | None, "Of those GPUs, once they have been sampled"]
    doing: Annotated[str, "What it is doing, in words"]


class Machines(TypedDict):
    machines: Annotated[list[Machine], "Every rental that is not confirmed gone, oldest first"]
    notes: Annotated[list[str], "Such as that no worker is up"]


class EndedMachine(TypedDict):
    id: Annotated[str, "The machine that is being ended"]
    jobs: Annotated[list[str], "The ids of the jobs that are stopped, and will wait for another"]
    notes: Annotated[list[str], "Such as that no worker is up"]


class Removed(TypedDict):
    removed: Annotated[list[str], "The ids of the jobs, or of the alert"]


class ListedOffer(Offer):
    country: Annotated[str | None, "The machine's country code, if known"]


class AdmittedOffer(ListedOffer):
    usd_per_hour: Annotated[float, "The hourly rate that this job would pay"]
    estimate: Annotated[Estimate, "The expected time and cost of the whole run"]


class RejectedOffer(ListedOffer):
    reason: Annotated[str, "Why the job cannot take it"]


class Product(TypedDict):
    provider: Annotated[str, "The market"]
    gpu: Annotated[str, "The GPU model"]
    gpu_count: Annotated[int, "GPUs per machine"]


class Outlook(Product):
    kind: Annotated[str, "`spot` or `on-demand`"]
    share_met: Annotated[float, "The fraction of the time with a price within `max_price`"]
    typical_wait_s: Annotated[float | None, "The median wait for one; null if over `span_s`"]
    span_s: Annotated[float, "The length of the history that was used"]


class SweepPlan(ListedOffer):
    usd_per_hour: Annotated[float, "The hourly rate of the best machine"]
    jobs: Annotated[int, "The number of jobs in the sweep"]
    machines: Annotated[int, "How many machines would be rented"]
    jobs_per_machine: Annotated[int, "How many jobs would run on each at once"]
    why: Annotated[str, "Why that many machines"]


class Offers(TypedDict):
    plan: Annotated[SweepPlan | None, "What would be rented for a whole sweep"]
    admitted: Annotated[list[AdmittedOffer], "The offers that the job could take now, best first"]
    rejected: Annotated[list[RejectedOffer], "The other offers"]
    notes: Annotated[list[str], "Why none was admitted, and providers that failed or were skipped"]
    outlook: Annotated[list[Outlook], "How often `max_price` was met in the last 7 days"]


class Price(Product):
    spot_usd_per_hour: Annotated[float | None, "The lowest spot rent; null without stock"]
    on_demand_usd_per_hour: Annotated[float | None, "The lowest on-demand rent; null without stock"]
    spot_stock: Annotated[int, "The number of spot offers"]
    on_demand_stock: Annotated[int, "The number of on-demand offers"]
    seen_at: Annotated[str, "When the older of the two prices was last seen"]


class PriceHistory(Product):
    kind: Annotated[str, "`spot` or `on-demand`"]
    points: Annotated[
        list[tuple[float, float | None]], "Each change: Unix time, and rent or null without stock"
    ]
    seen_until: Annotated[float, "The Unix time of the last scan"]


class Prices(TypedDict):
    prices: Annotated[list[Price], "One for each GPU model, count and market"]
    notes: Annotated[list[str], "Markets that failed or were skipped"]
    history: NotRequired[Annotated[list[PriceHistory], "Only with `history`"]]


class Alert(TypedDict):
    id: Annotated[str, "The alert's id"]
    gpu: Annotated[str, "The GPU model"]
    gpu_count: Annotated[int, "GPUs per machine"]
    kind: Annotated[str, "`any`, `spot` or `on-demand`"]
    max_price: Annotated[float, "It fires at or below this many USD per hour"]
    met: Annotated[bool, "Whether the price was within the limit at the last scan"]


class Alerts(TypedDict):
    alerts: Annotated[list[Alert], "Every alert"]


class CostRow(Cost):
    id: Annotated[str, "The job's or group's id, the provider, the user, or the UTC date"]
    name: Annotated[str, "The job's or group's name; otherwise the same as `id`"]
    orders: Annotated[int, "The number of orders in this row"]
    unbilled: Annotated[int, "How many of them are rentals that `billed_usd` does not cover"]


class Costs(TypedDict):
    by: Annotated[str, "`job`, `group`, `provider`, `user` or `day`"]
    rows: Annotated[list[CostRow], "One for each job, group, provider, user or day"]
    total_usd: Annotated[float, "The sum of `cost_usd` over the rows"]


class Orphan(TypedDict):
    provider: Annotated[str, "The market or pool"]
    machine_id: Annotated[str, "The provider's id of the machine"]
    label: Annotated[str | None, "Our label on it; without one it is never ended"]
    usd_per_hour: Annotated[float | None, "Its hourly rate, if the provider states it"]
    outcome: Annotated[str, "Starts with `listed`, `ambiguous`, `ending`, `ended` or `failed`"]


class Orphans(TypedDict):
    orphans: Annotated[list[Orphan], "Machines that look like ours and have no order"]
    notes: Annotated[list[str], "Providers whose machines could not be listed"]


class Check(TypedDict):
    name: Annotated[str, "What was checked"]
    result: Annotated[str, "`ok`, `failed`, `skipped`, `not run`, `unavailable` or `pending`"]
    detail: Annotated[str, "What was found"]


class Checks(TypedDict):
    ok: Annotated[bool, "Whether no check failed"]
    checks: Annotated[list[Check], "One for each server, tool and provider"]


class Trial(TypedDict):
    provider: Annotated[str, "The market"]
    job_id: Annotated[str | None, "The trial's job, if one was queued"]
    cost_usd: Annotated[float, "What the trial cost"]
    checks: Annotated[list[Check], "One for each thing that the trial verifies"]


class Trials(TypedDict):
    ok: Annotated[bool, "Whether no check is `failed` or `not run`"]
    cost_usd: Annotated[float, "What all the trials cost"]
    markets: Annotated[list[Trial], "One for each market"]
    transcript: Annotated[str | None, "The transcript's path; null if it could not be written"]


class PolicyResult(TypedDict):
    mean_cost_usd: Annotated[float, "The mean cost of one job"]
    missed_deadlines: Annotated[int, "The number of jobs that finished late"]
    saving: Annotated[float, "The fraction saved, against renting on-demand at once"]


class TraceResult(TypedDict):
    trace: Annotated[str, "The trace's name"]
    jobs: Annotated[int, "The number of jobs simulated on it"]
    policies: Annotated[dict[str, PolicyResult], "By the policy's name"]


class Backtest(TypedDict):
    kind: Annotated[str, "What the traces record: `availability` or `prices`"]
    work_h: Annotated[float, "The length of each simulated job"]
    deadline_h: Annotated[float, "The time that each job has"]
    jobs: Annotated[int, "The number of jobs simulated on all traces"]
    policies: Annotated[dict[str, PolicyResult], "By the policy's name; traces weigh the same"]
    traces: Annotated[list[TraceResult], "One for each trace"]
    notes: Annotated[list[str], "Traces that were left out"]


class Converted(TypedDict):
    jobs: Annotated[list[dict[str, Any]], "The fields of the job, or of each stage of a pipeline"]
    notes: Annotated[list[str], "What was ignored, and what the job still needs"]


class Migrated(TypedDict):
    schema: Annotated[str, "The database schema's revision"]


class User(TypedDict):
    name: Annotated[str, "The user's name"]
    admin: Annotated[bool, "Whether the user may see and change everything"]
    daily_budget_usd: Annotated[float | None, "The most that their jobs may cost in a UTC day"]
    monthly_budget_usd: Annotated[float | None, "The same for a UTC month"]
    max_machines: Annotated[int | None, "The most rentals and slots that they may hold at once"]
    secrets: Annotated[list[str], "The workers' secrets that are shared with them"]
    pools: Annotated[list[str], "The pools that are open to them"]
    urls: Annotated[list[str], "The URLs below which the server may read and write for them"]
    volumes: Annotated[list[str], "The network volumes that they may mount"]


class Users(TypedDict):
    users: Annotated[list[User], "Every user, by name"]


class NewToken(TypedDict):
    name: Annotated[str, "The user's name"]
    token: Annotated[str, "The token, which is never shown again"]
    token_id: Annotated[str, "Names the token when it is listed or revoked"]
    expires_at: Annotated[str | None, "When it stops working"]


class Token(TypedDict):
    id: Annotated[str, "The token's id"]
    state: Annotated[str, "`valid`, `expired` or `revoked`"]
    created_at: Annotated[str, "When it was made"]
    expires_at: Annotated[str | None, "When it stops working"]


class Tokens(TypedDict):
    tokens: Annotated[list[Token], "All of the user's tokens, oldest first"]


class RemovedUser(TypedDict):
    name: Annotated[str, "The user's name"]
    cancelled: Annotated[list[str], "The ids of their jobs that had not ended"]


class Secret(TypedDict):
    name: Annotated[str, "The name by which a job asks for it"]
    shared: Annotated[bool, "Whether it is the workers' and not your own"]
    updated_at: Annotated[str | None, "When you last set it"]


class Secrets(TypedDict):
    secrets: Annotated[list[Secret], "Your own secrets, and those that are shared with you"]


class LoggedIn(TypedDict):
    url: Annotated[str, "The server"]
    user: Annotated[User, "Whose token it is"]


# Only the HTTP API returns the types below.


class Target(TypedDict):
    id: str
    is_group: bool
    counts: Counts


class Task(TypedDict):
    was_stored: bool
    counts: Counts


class LogPiece(TypedDict):
    base64: str  # of the next bytes, as they are stored
    cursor: str  # where the next request goes on
    has_more: bool  # stored already
    has_ended: bool  # the job has, and this is the end of its log


class EventPage(TypedDict):
    events: list[Event]
    is_last: bool
    settled_id: int  # no event up to this one can still appear


class JobToFetch(TypedDict):
    id: str
    folder: str
    is_unfinished: bool


class FetchPlan(TypedDict):
    folder: str  # that holds all of it
    is_group: bool
    jobs: list[JobToFetch]
    best: list[str]  # the folder of each sweep's best run
    notes: list[str]


class PartStatus(TypedDict):
    is_stored: bool
    url: str | None  # takes a PUT of the part, straight into the bucket


class StoredFile(TypedDict):
    path: str
    size: int
    target: str
    version: str


class JobSource(TypedDict):
    id: str
    source: dict[str, Any]  # as `AddJob.source`
    stage: str | None
    subfolder: str | None
    inputs: list[dict[str, Any]]
    snapshot: str | None


class JobSources(TypedDict):
    jobs: list[JobSource]
    snapshots: dict[str, list[StoredFile]]
