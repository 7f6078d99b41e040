"""What a pod's status means for its job."""

import re
from datetime import datetime
from typing import NamedTuple

from gpusched.providers.base import State, StopCause
from gpusched.providers.kubernetes.kubectl import Json
from gpusched.providers.kubernetes.manifest import CONTAINER

START_PATIENCE_S = 300  # for an error that may pass, such as a registry's outage
_STARTING = ("ContainerCreating", "PodInitializing")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_NO_SUCH_IMAGE = re.compile(
    r"not found|manifest unknown|no match for platform|access denied|unauthorized|403 Forbidden",
    re.IGNORECASE,
)
_OWN_DISK_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage")
_UNFIT_IMAGE = re.compile(r"executable file not found|exec format error|sleep: .*not found")


class Reading(NamedTuple):
    state: State
    detail: str = ""
    stop_cause: StopCause | None = None


def read(pod: Json, now: float) -> Reading:
    status = pod.get("status", {})
    statuses = status.get("containerStatuses") or []
    container: Json = next((each["state"] for each in statuses if each["name"] == CONTAINER), {})
    is_deleted = "deletionTimestamp" in pod["metadata"]
    has_ended = status.get("phase") in ("Succeeded", "Failed")
    is_placed = bool(pod["spec"].get("nodeName"))
    if is_deleted or has_ended or "terminated" in container:
        ending = _ending(status, container.get("terminated", {}), is_deleted)
        # Nothing of it can run any more, although a finalizer may keep it listed.
        is_gone = is_deleted and (has_ended or not is_placed)
        return ending._replace(state="gone") if is_gone else ending
    if not is_placed:
        why = _words(_condition(status, "PodScheduled"))
        if gates := ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", [])):
            why = f"it is held by {gates}"
        return Reading("queued", f"the pod waits for a node{f': {why}' if why else ''}")
    if "running" in container:
        return Reading("running")
    began = status.get("startTime")
    waited_s = now - datetime.fromisoformat(began).timestamp() if began else 0
    return _starting(container.get("waiting", {}), waited_s)


def _ending(status: Json, end: Json, is_deleted: bool) -> Reading:
    reason, disruption = status.get("reason"), _condition(status, "DisruptionTarget")
    if end.get("reason") == "OOMKilled":
        return _fault("the pod ran out of memory; raise memory_gb")
    if reason == "DeadlineExceeded" or _OWN_DISK_LIMIT.search(status.get("message", "")):
        return _fault(_words(status))
    if reason in ("Evicted", "Preempting", "Terminated", "NodeShutdown"):
        return Reading("stopped", _words(status), StopCause.PREEMPTED)
    if disruption.get("status") == "True":
        return Reading("stopped", _words(disruption), StopCause.PREEMPTED)
    if is_deleted:
        return Reading("stopped", "the pod was deleted", StopCause.PREEMPTED)
    if _UNFIT_IMAGE.search(end.get("message", "")):
        return _fault(f"the image cannot run sh and sleep on this node: {end['message']}")
    if end.get("exitCode") == 0:
        return Reading("failed", "the pod ended itself, since no worker came in time")
    if reason or not end:
        return Reading("failed", _words(status) or "the pod failed")
    return Reading("failed", f"the container exited with {end.get('exitCode')}: {_words(end)}")


def _starting(waiting: Json, waited_s: float) -> Reading:
    reason = waiting.get("reason")
    if reason is None or reason in _STARTING:
        return Reading("booting", "the pod is pulling its image or mounting its volumes")
    is_pull = "Image" in reason
    detail = f"{'cannot pull the image' if is_pull else 'cannot start the pod'}: {_words(waiting)}"
    is_refused = is_pull and _NO_SUCH_IMAGE.search(waiting.get("message", ""))
    if is_refused or reason in _HOPELESS or waited_s > START_PATIENCE_S:
        return _fault(detail)
    return Reading("booting", detail)


def _fault(detail: str) -> Reading:
    return Reading("failed", detail, StopCause.JOB_FAULT)


def _condition(status: Json, kind: str) -> Json:
    return next((each for each in status.get("conditions") or [] if each["type"] == kind), {})


def _words(record: Json) -> str:
    return ": ".join(filter(None, (record.get("reason"), record.get("message"))))
