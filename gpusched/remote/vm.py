"""Prepare a rented virtual machine: its largest disk, and a container of the job's image."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from gpusched.placement import gpus, images
from gpusched.placement.offer import Offer
from gpusched.remote.access import Container
from gpusched.remote.errors import RemoteError
from gpusched.remote.host import CALL_TIMEOUT_S, Host
from gpusched.remote.run import assignments
from gpusched.remote.scripts import sh_source
from gpusched.spec import JobSpec
from gpusched.text import one_line, printable

Blame = Literal[
    "image",  # it would fail in the same way on any machine
    "fit",  # the machine works, but not for this image
    "machine",  # or a registry's passing trouble
]

_MAX_OUTPUT = 1 << 16
_REFUSED = (
    "manifest unknown|not found|does not exist|access denied|access to the resource is denied"
    "|unauthorized|^denied|: denied|(incorrect|invalid) username|invalid reference format"
)
# The stage, Docker's words, who is to blame and what to do. The first match counts.
_CAUSES: tuple[tuple[str, str, Blame, str], ...] = (
    ("pull|start", "no match(ing manifest)? for|exec format error", "fit", "it is for another CPU"),
    ("pull|start", "no space left", "fit", "it does not fit on the system disk"),
    ("start", "unsatisfied condition", "fit", "it needs a newer driver; set placement.min_cuda"),
    ("start", r"exec: \W*sh\W*: executable file not found", "image", "it has no sh to run the job"),
    ("pull", _REFUSED, "image", "check its name, and image_login if it is private"),
)
_STAGES = {
    "docker": "Docker does not work on the machine",
    "pull": "image {} could not be pulled",
    "start": "image {} could not be started",
}


@dataclass(frozen=True)
class Failure:
    blame: Blame
    detail: str
    tries: int  # on this machine, so far


def prepare_host(host: Host, spec: JobSpec) -> None:
    """For a job that runs on the machine's own system: give its folders room for `disk_gb`."""
    _call(host, spec, "prepare_host")


def poll_container(
    host: Host, spec: JobSpec, offer: Offer, login: tuple[str, str] | None
) -> Container | Failure | None:
    """Begin or go on with starting the job's image. None while that is under way.

    A call after a failure tries again. No trace of `login` is left when the container starts.
    """
    user, password = login or ("", "")
    settings = assignments(
        label=host.label,
        image=spec.image,
        registry=images.parse(spec.image).registry or "",
        user=user,
        gpus="1" if offer.gpu_count and gpus.is_nvidia(offer.gpu or "") else "",
    )
    said = printable(_call(host, spec, settings + "poll_container", os.fsencode(password)))
    state, _, errors = said.partition("\n")
    if state == "working":
        return None
    if state in ("ready", "ready sudo"):
        return Container(name=host.label, sudo=state != "ready")
    if failed := re.fullmatch(rf"failed ({'|'.join(_STAGES)}) (\d{{1,6}})", state):
        errors = errors.replace(password, "***") if password else errors
        return _explain(spec.image, failed[1], errors, int(failed[2]))
    raise RemoteError(f"unexpected answer about the container: {one_line(said)}")


def _call(host: Host, spec: JobSpec, script: str, stdin: bytes = b"") -> bytes:
    script = assignments(disk_kb=round(spec.disk_gb * 1e9 / 1024)) + sh_source("vm") + script
    done = host.shell.run(script, timeout_s=CALL_TIMEOUT_S, stdin=stdin, max_output=_MAX_OUTPUT)
    return done.checked("preparing the machine")


def _explain(image: str, stage: str, errors: str, tries: int) -> Failure:
    what, words = _STAGES[stage].format(image), one_line(errors)
    for stages, sign, blame, advice in _CAUSES:
        if re.fullmatch(stages, stage) and re.search(sign, errors, re.IGNORECASE | re.MULTILINE):
            return Failure(blame, f"{what}: {advice} ({words})", tries)
    return Failure("machine", f"{what}: {words}", tries)
