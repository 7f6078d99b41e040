"""The states of jobs, instances and allocations, and the one table of allowed transitions.

The models check every change of state against the table, and docs/states.md is drawn from it.
"""

from enum import StrEnum, auto


class JobStatus(StrEnum):
    PENDING = auto()
    RUNNING = auto()
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()


class InstanceState(StrEnum):
    REQUESTED = auto()
    CREATING = auto()
    UNCONFIRMED = auto()
    BOOTING = auto()
    PROBING = auto()
    READY = auto()
    IDLE = auto()  # cleaned, and waiting for a next job
    PARKED = auto()  # stopped with results on its disk, and being started again
    TERMINATING = auto()
    TERMINATED = auto()


class AllocationState(StrEnum):
    PENDING = auto()
    STAGING = auto()
    RUNNING = auto()
    STOPPING = auto()
    COLLECTING = auto()
    HELD = auto()
    CLEANING = auto()
    DONE = auto()
    LOST = auto()


class Route(StrEnum):
    """How an allocation's data travels."""

    DOWNLOADING = auto()  # its agent has begun, and the route is not known yet
    DIRECT = auto()  # between the machine and the bucket
    RELAYED = auto()  # through the worker


class EndReason(StrEnum):
    """Why an attempt ended."""

    COMPLETED = auto()
    STOPPED_EARLY = auto()  # behind the other runs of its sweep
    FAILED = auto()  # the command failed; the only reason that uses up a retry
    CANCELLED = auto()
    TIMEOUT = auto()
    OUTPUTS_LOST = auto()
    INVALID = auto()  # no machine could run the job as it is written
    BUDGET = auto()
    MOVED = auto()  # by the deadline policy
    PEER_ENDED = auto()  # another of the job's nodes ended without success
    PREEMPTED = auto()
    LOST = auto()
    BAD_HOST = auto()
    TOO_SLOW = auto()
    OVERPRICED = auto()
    REFUSED = auto()  # for this job; the offer may suit another
    NO_ROOM = auto()  # for the cores or the RAM that this job asked for
    RATE_LIMITED = auto()
    ERROR = auto()  # on our side, such as an artifact store that is down
    CRASHED = auto()  # a bug in gpusched, which would recur on another machine
    NO_FUNDS = auto()
    OFFER_GONE = auto()
    REPRICED = auto()
    NOT_CREATED = auto()


class Step(StrEnum):
    """The Celery tasks that move instances and allocations on."""

    LAUNCH = "launch_job"
    AWAIT_READY = "await_ready"
    PROBE = "probe_network"
    MONITOR = "monitor_order"
    SETTLE = "settle_cost"


_J, _I, _A = JobStatus, InstanceState, AllocationState

TRANSITIONS: dict[type[StrEnum], dict[StrEnum, tuple[StrEnum, ...]]] = {
    JobStatus: {
        _J.PENDING: (_J.RUNNING, _J.FAILED, _J.CANCELLED),
        _J.RUNNING: (_J.PENDING, _J.COMPLETED, _J.FAILED, _J.CANCELLED),
        _J.COMPLETED: (_J.PENDING,),  # by `retry --update`
        _J.FAILED: (_J.PENDING,),
        _J.CANCELLED: (_J.PENDING,),
    },
    InstanceState: {
        # A pool's slot needs no create call, and a local one no boot either.
        _I.REQUESTED: (_I.CREATING, _I.BOOTING, _I.READY, _I.TERMINATING),
        _I.CREATING: (_I.REQUESTED, _I.UNCONFIRMED, _I.BOOTING, _I.READY, _I.TERMINATING),
        _I.UNCONFIRMED: (_I.BOOTING, _I.TERMINATING),
        _I.BOOTING: (_I.PROBING, _I.READY, _I.TERMINATING),
        _I.PROBING: (_I.READY, _I.TERMINATING),
        _I.READY: (_I.IDLE, _I.PARKED, _I.TERMINATING),
        _I.IDLE: (_I.READY, _I.TERMINATING),
        _I.PARKED: (_I.READY, _I.TERMINATING),
        _I.TERMINATING: (_I.TERMINATED,),
        _I.TERMINATED: (_I.TERMINATING,),  # when the provider lists the machine after all
    },
    AllocationState: {
        _A.PENDING: (_A.STAGING, _A.DONE, _A.LOST),
        _A.STAGING: (_A.RUNNING, _A.CLEANING, _A.DONE, _A.LOST),
        _A.RUNNING: (_A.STOPPING, _A.COLLECTING, _A.HELD, _A.CLEANING, _A.DONE, _A.LOST),
        _A.STOPPING: (_A.COLLECTING, _A.HELD, _A.CLEANING, _A.DONE, _A.LOST),
        _A.COLLECTING: (_A.HELD, _A.CLEANING, _A.DONE, _A.LOST),
        _A.HELD: (_A.CLEANING, _A.DONE, _A.LOST),
        _A.CLEANING: (_A.DONE, _A.LOST),
        _A.DONE: (),
        _A.LOST: (),
    },
}

# The task that runs in each state. In any other state the row waits, or is finished.
STEPS: dict[StrEnum, Step] = {
    **dict.fromkeys((_I.REQUESTED, _I.CREATING, _I.UNCONFIRMED), Step.LAUNCH),
    **dict.fromkeys((_I.BOOTING, _I.PARKED), Step.AWAIT_READY),
    _I.PROBING: Step.PROBE,
    **dict.fromkeys((_A.STAGING, _A.RUNNING, _A.STOPPING, _A.COLLECTING, _A.HELD), Step.MONITOR),
    _A.CLEANING: Step.MONITOR,
    **dict.fromkeys((_I.IDLE, _I.TERMINATING), Step.SETTLE),
}


class InvalidTransition(Exception):
    """A change of state that the table does not allow, which is always a bug."""


def check_transition(kind: type[StrEnum], old: str | None, new: str) -> None:
    """Raise InvalidTransition unless the change is allowed. `old` is None for a new row."""
    if old not in (None, new) and new not in TRANSITIONS[kind][kind(old)]:
        raise InvalidTransition(f"{kind.__name__} cannot go from {old} to {new}")
