"""What hosts and providers did before. Old observations count for less."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gpusched.placement import gpus
from gpusched.spec import JobSpec

HALF_LIFE_S = 7 * 86400.0
FORGOTTEN_AFTER_S = 8 * HALF_LIFE_S

What = Literal[
    "boot_s",
    "download_mbps",  # between a worker and the host, as is the next
    "upload_mbps",
    "direct_mbps",  # from a bucket to the host
    "relayed",  # the host could not reach the bucket
    "rtt_ms",
    "run_s",
    "worked",
    "broken",
    "preempted",
]
Host = tuple[str, str | None]  # provider and host id


@dataclass(frozen=True, slots=True)
class Observation:
    provider: str
    host_id: str | None
    country: str | None
    what: What
    value: float  # for "preempted", the seconds that the machine lasted
    at: float
    subject: str = ""  # the latency target of "rtt_ms"; the run or setup of "run_s"


@dataclass(slots=True)
class Recall:
    """Observations of one thing, each weighted by its age."""

    weight: float = 0
    total: float = 0
    latest: float = 0
    latest_age_s: float = float("inf")

    def add(self, value: float, age_s: float) -> None:
        weight = 0.5 ** (age_s / HALF_LIFE_S)
        self.weight += weight
        self.total += weight * value
        if age_s <= self.latest_age_s:
            self.latest, self.latest_age_s = value, age_s


class Memory:
    """Recalls, each looked up by `(what, subject)` and then by host, provider or country."""

    def __init__(self, observations: Iterable[Observation], now: float) -> None:
        self.hosts: dict[tuple[What, str], dict[Host, Recall]] = {}
        self.providers: dict[tuple[What, str], dict[str, Recall]] = {}
        self.countries: dict[tuple[What, str], dict[str, Recall]] = {}
        self.runs: dict[str, Recall] = {}
        for seen in observations:
            age_s = max(0.0, now - seen.at)
            if age_s > FORGOTTEN_AFTER_S or not 0 <= seen.value < float("inf"):
                continue
            if seen.what == "run_s":
                self.runs.setdefault(seen.subject, Recall()).add(seen.value, age_s)
                continue
            topic = (seen.what, seen.subject if seen.what == "rtt_ms" else "")
            recalls = [self.providers.setdefault(topic, {}).setdefault(seen.provider, Recall())]
            if seen.host_id is not None:
                host = (seen.provider, seen.host_id)
                recalls.append(self.hosts.setdefault(topic, {}).setdefault(host, Recall()))
            if seen.country is not None:
                countries = self.countries.setdefault(topic, {})
                recalls.append(countries.setdefault(seen.country, Recall()))
            for recall in recalls:
                recall.add(seen.value, age_s)


def work_digest(spec: JobSpec) -> str:
    work = json.dumps([spec.command, spec.image, spec.gpu_count * spec.nodes // spec.jobs])
    return hashlib.sha256(work.encode()).hexdigest()[:16]


def run_subject(spec: JobSpec, gpu: str | None) -> str:
    """Equal for runs that should take equally long: one command on one GPU model."""
    return subject_on(work_digest(spec), gpus.model_name(gpu or ""))


def setup_subject(spec: JobSpec) -> str:
    """Equal for setups that should take equally long."""
    return f"setup {hashlib.sha256(json.dumps([spec.setup, spec.image]).encode()).hexdigest()[:16]}"


def subject_on(digest: str, model: str) -> str:
    return f"{digest} {model[:40]}"
