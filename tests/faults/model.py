"""Markets and machines in memory, on a clock that moves only when told. They keep the truth."""

import math
from dataclasses import dataclass, field
from decimal import Decimal

from gpusched.artifacts import trees
from gpusched.discovery.plugins import Capabilities
from gpusched.placement.offer import Offer
from gpusched.providers.base import CreateResult, Machine, OfferUnavailable, Provider, ScanResult
from gpusched.remote.access import Access, SshTarget
from gpusched.remote.cache import Layer, Survey
from gpusched.remote.errors import Unreachable
from gpusched.remote.host import PulledCheckpoint, PulledOutputs, RunStatus

PRICE = Decimal(36)  # a cent a second
MAX_PRICE = Decimal(40)
DEAR = Decimal(50)
BOOT_S = 0.5
GPUS = 2


class Clock:
    def __init__(self, at):
        self.at = at

    def __call__(self):
        self.at += 1e-4  # no two readings are equal, as on a real one
        return self.at


@dataclass(eq=False)
class Command:
    """The job's command is "SECONDS EXIT_CODE". Like the runner, this enforces its own limit."""

    label: str
    job_id: str
    began: float
    ends_at: float
    code: int
    limit_s: float | None
    cause: str | None = None
    gpus: frozenset = frozenset(range(GPUS))

    def outcome(self, now):
        """The exit code and its cause, once it has ended."""
        limit_at = math.inf if self.limit_s is None else self.began + self.limit_s
        if limit_at < min(now, self.ends_at):
            self.end(limit_at, 143, "time")
        return (self.code, self.cause) if self.ends_at <= now else None

    def end(self, at, code, cause=None):
        if at < self.ends_at:
            self.ends_at, self.code, self.cause = at, code, cause


@dataclass(eq=False)
class Box:
    id: str
    label: str
    offer_id: str
    image: str
    rate: Decimal
    created_at: float
    listed_from: float
    stopped_at: float | None = None
    ended_at: float | None = None
    reachable: bool = True
    layers: list = field(default_factory=list)
    vacated: set = field(default_factory=set)  # labels
    staged: dict = field(default_factory=dict)
    commands: dict = field(default_factory=dict)  # by label, as the runner's folders are

    def state(self, now):
        if self.ended_at or self.stopped_at:
            return "gone" if self.ended_at else "stopped"
        return "running" if now >= self.created_at + BOOT_S else "booting"

    def halt(self, now, *, for_good):
        self.stopped_at = self.stopped_at or now
        self.ended_at = self.ended_at or (now if for_good else None)
        for command in self.commands.values():
            command.end(now, 137)

    def billed(self, until):
        seconds = min(self.stopped_at or until, until) - self.created_at
        return float(self.rate) * max(seconds, 0) / 3600


class Market(Provider):
    """With labels it sells machine types. Without, single servers, and its create gives no id."""

    def __init__(self, name, labels, clock, on_create, on_terminate):
        self.on_terminate = on_terminate
        self.name, self.labels, self.clock, self.on_create = name, labels, clock, on_create
        self.capabilities = Capabilities(labels_machines=labels, has_timer=False)
        self.prices = {"1": PRICE, "2": PRICE, "3": PRICE, "dear": DEAR}
        self.boxes, self.fairly_quoted_at = {}, {}
        self.next_lag_s = 0

    def _is_free(self, offer_id):
        return self.labels or all(b.ended_at for b in self.boxes.values() if b.offer_id == offer_id)

    def _offer(self, offer_id):
        if not self._is_free(offer_id):
            raise OfferUnavailable("taken")
        return Offer(
            provider=self.name,
            id=offer_id,
            gpu="RTX 4090",
            gpu_count=GPUS,
            rent_usd_per_hour=self.prices[offer_id],
            claims=() if self.labels else (offer_id,),
            boot_s=BOOT_S,
        )

    def offers(self, wants):
        return ScanResult([self._offer(each) for each in self.prices if self._is_free(each)])

    def quote(self, offer):
        if self.prices[offer.id] <= MAX_PRICE:
            self.fairly_quoted_at[offer.id] = self.clock()
        return self._offer(offer.id)

    def create(self, purchase):
        now, offer = self.clock(), self._offer(purchase.offer.id)
        box = self.rent(purchase.label, offer.id, purchase.spec.image)
        box.listed_from, self.next_lag_s = now + self.next_lag_s, 0
        self.on_create(self, box)
        return CreateResult(box.id if self.labels else None)

    def rent(self, label, offer_id, image):
        now, rate = self.clock(), self.prices[offer_id]
        box = Box(f"{self.name}-{len(self.boxes)}", label, offer_id, image, rate, now, now)
        self.boxes[box.id] = box
        return box

    def _describe(self, box):
        state = box.state(self.clock())
        return Machine(
            id=box.id,
            state=state,
            billing="none" if box.stopped_at else "full",
            label=box.label if self.labels else None,
            access=Access(ssh=SshTarget(host=box.id)) if state == "running" else None,
            usd_per_hour=box.rate,
            created_at=box.created_at,
            offer_id=box.offer_id,
            image=box.image,
        )

    def machines(self):
        listed = [b for b in self.boxes.values() if not b.ended_at and b.listed_from < self.clock()]
        return [self._describe(box) for box in listed]

    def machine(self, machine_id):
        return self._describe(self.boxes[machine_id])

    def terminate(self, machine_id):
        box = self.boxes[machine_id]
        was_gone = box.ended_at is not None
        self.on_terminate(box)
        box.halt(self.clock(), for_good=True)
        return was_gone


class Host:
    """Stands in for gpusched.remote.host.Host."""

    CALLS = ("connect", "survey", "stage", "start", "poll", "stop", "vacate")
    CALLS += ("pull_checkpoint", "pull_outputs")

    def __init__(self, box, label, clock, on_start):
        self._box, self.label, self.clock, self.on_start = box, label, clock, on_start

    @property
    def box(self):
        if self._box.state(self.clock()) != "running" or not self._box.reachable:
            raise Unreachable("no answer")
        return self._box

    def connect(self):
        return f"key of {self.box.id}"

    def stage(self, run, *_):
        self.box.staged.setdefault(self.label, run)
        return 0

    def start(self, on_exit):
        box, now = self.box, self.clock()
        if self.label not in box.commands and self.label not in box.vacated:
            run = box.staged[self.label]
            seconds, code = map(int, run.command.split()[:2])
            if run.setup and not (run.cache and run.cache.is_set_up):  # its text is its length
                seconds += int(run.setup)
                box.layers = (
                    [Layer("setup", True, *run.cache.key(False).split()[:3], False)]
                    if run.cache
                    else []
                )
            job_id = run.env["GPUSCHED_JOB_ID"]
            command = Command(self.label, job_id, now, now + seconds, code, run.limit_s)
            if gpus := run.env.get("CUDA_VISIBLE_DEVICES"):
                command.gpus = frozenset(map(int, gpus.split(",")))
            self.on_start(box, command)
            box.commands[self.label] = command

    def poll(self, log_offset, limit_s):
        now = self.clock()
        if not (command := self.box.commands.get(self.label)):
            return RunStatus("new")
        if outcome := command.outcome(now):
            return RunStatus("exited", *outcome, command.ends_at - command.began)
        command.limit_s = limit_s
        return RunStatus("running", elapsed_s=now - command.began)

    def stop(self):
        self.box.commands[self.label].end(self.clock(), 143, "stopped")

    def pull_checkpoint(
        self, artifacts, job_id, run, previous, settled, keep_trying=None, peers=()
    ):
        pointer = f"jobs/{job_id}/checkpoints/{int(self.clock())}-{self.box.id}"
        trees.write_manifest(artifacts.bucket, pointer, [])
        return PulledCheckpoint(pointer)

    def pull_outputs(self, artifacts, job_id, run, keep_trying=None):
        return PulledOutputs(outputs_of(self.box, job_id))

    def survey(self, *_):
        return Survey(self.box.layers)

    def vacate(self, how):
        self.box.vacated.add(self.label)
        if command := self.box.commands.get(self.label):
            command.end(self.clock(), 137, "stopped")
        return ""

    def close(self):
        pass


def outputs_of(box, job_id):
    return f"jobs/{job_id}/outputs/{box.id}"
