"""Writes the manual's page of states from the transition table.

python -m tests.docs.state_diagrams > docs/states.md
"""

from gpusched.store.states import STEPS, TRANSITIONS, AllocationState, InstanceState, JobStatus

INTRODUCTION = """\
<!-- Generated: python -m tests.docs.state_diagrams > docs/states.md -->
# States

These diagrams show every change of state that gpusched allows. The [glossary](glossary.md)
defines the terms. An attempt has no states of its own. It is live while its job is running.
"""
MEANINGS = {
    JobStatus: {
        "pending": "It waits for a machine, or for another job",
        "running": "It has a live attempt",
        "completed": "Its command exited with 0, and its outputs are stored",
        "failed": "It ended without success. `retry` queues it again",
        "cancelled": "A user stopped it. `retry` queues it again",
    },
    InstanceState: {
        "requested": "The offer is claimed and the money is reserved, but nothing is rented yet",
        "creating": "The create call is being sent. If the provider declines it, it may be retried",
        "unconfirmed": "The create call gave no machine id, so gpusched searches the listing",
        "booting": "The machine exists, and is not yet ready for commands",
        "probing": "Its hardware and its network are being checked",
        "ready": "Its allocations are using it",
        "idle": "It has been cleaned, and waits for a next job",
        "parked": "The machine has stopped with results on its disk, and is being started again",
        "terminating": "gpusched is ending it, and waits for the provider to confirm that",
        "terminated": "It is gone and its cost is recorded. If it reappears, it is ended again",
    },
    AllocationState: {
        "pending": "It waits for its instance",
        "staging": "The inputs and the checkpoint are being sent",
        "running": "The command has been started",
        "stopping": "The command has been sent SIGTERM",
        "collecting": "The last checkpoint and the outputs are being fetched",
        "held": "The machine is kept for inspection, if the job has `keep_on_failure`",
        "cleaning": "Its processes and files are being removed from a machine that stays",
        "done": "It has finished with its machine",
        "lost": "Its machine was preempted, lost or broken",
    },
}
TITLES = {JobStatus: "Jobs", InstanceState: "Instances", AllocationState: "Allocations"}


def section(kind):
    yield f"## {TITLES[kind]}\n\n```mermaid\nstateDiagram-v2\n    [*] --> {next(iter(kind))}"
    yield from (f"    {old} --> {new}" for old in kind for new in TRANSITIONS[kind][old])
    yield "```\n\n| State | Meaning | Task |\n|---|---|---|"
    for state in kind:
        step = STEPS.get(state) if kind is not JobStatus else None
        yield f"| `{state}` | {MEANINGS[kind][state]} | {f'`{step}`' if step else ''} |"
    yield ""


def page():
    return "\n".join([INTRODUCTION, *(line for kind in TRANSITIONS for line in section(kind))])


if __name__ == "__main__":
    print(page(), end="")
