"""Starts a machine's agent and talks to it, over the order's connection."""

import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from shlex import quote

from pydantic import TypeAdapter, ValidationError

from gpusched.artifacts.trees import Download, Entry
from gpusched.remote.agent.bundle import bundle
from gpusched.remote.agent.messages import Instructions, Status, Uploads, Urls
from gpusched.remote.environment import load_image
from gpusched.remote.errors import InvalidResponse
from gpusched.remote.host import CALL_TIMEOUT_S, END_TIMEOUT_S, Host
from gpusched.remote.listing import MAX_LISTING_BYTES
from gpusched.remote.scripts import sh_source

NO_PYTHON = "the machine has no Python 3.10 or later"
_STATUS = TypeAdapter(Status)
_MOST_STATUS_BYTES = 1 << 16


class AgentClient:
    def __init__(self, host: Host) -> None:
        self._host = host

    def start(
        self,
        files: Sequence[Entry],
        downloads: Mapping[str, Download],
        what: str,
        uploads: tuple[Uploads, Urls] | None,
        patience_s: float,
        longest_pause_s: float,
    ) -> bool:
        """Start it unless it runs, or the command has begun. False if it cannot run there."""
        plan = {
            "files": files,
            "downloads": downloads,
            "what": what,
            "uploads": vars(uploads[0]) if uploads else None,
            "patience_s": patience_s,
            "longest_pause_s": longest_pause_s,
        }
        excludes = uploads is not None and any(rule.exclude for rule in uploads[0].outputs)
        contents = {
            "code": bundle(with_pathspec=excludes),
            "plan": json.dumps(plan).encode(),
            "urls": json.dumps(vars(uploads[1]) if uploads else None).encode(),
        }
        script = f"{load_image(self._host.access)}start_agent\n"
        return self._call("starting the agent", script, _tar(contents), END_TIMEOUT_S) != b"none\n"

    def exchange(self, instructions: Instructions, wait_s: float = 0) -> tuple[Status | None, bool]:
        """Its status, unless that is unreadable, and whether it runs.

        Waits up to `wait_s` for its downloads to end.
        """
        script = f"report_agent {quote(json.dumps(vars(instructions)))} {round(wait_s * 20)}\n"
        state, _, text = self._call("asking the agent", script).partition(b"\n")
        try:
            return _STATUS.validate_json(text[:_MOST_STATUS_BYTES]), state == b"running"
        except ValidationError:
            return None, state == b"running"

    def downloaded(self) -> set[str]:
        """The blobs that it has put in place."""
        try:
            return set(map(str, json.loads(self._call("asking the agent", "cat agent/downloaded"))))
        except (ValueError, TypeError, RecursionError):
            raise InvalidResponse("the machine's list of downloads is malformed") from None

    def renew(self, urls: Urls) -> None:
        data = json.dumps(asdict(urls)).encode()
        self._call("renewing the upload URLs", f"replace_urls {len(data)}\n", data)

    def stop(self) -> None:
        self._call("stopping the agent", "stop_agent\n")

    def _call(
        self, doing: str, script: str, stdin: bytes = b"", timeout_s: float = CALL_TIMEOUT_S
    ) -> bytes:
        script = self._host.enter + sh_source("processes") + sh_source("agent") + script
        shell = self._host.shell
        done = shell.run(script, timeout_s=timeout_s, stdin=stdin, max_output=MAX_LISTING_BYTES)
        return done.checked(doing)


def _tar(contents: Mapping[str, bytes]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o600
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()
