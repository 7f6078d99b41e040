"""The agent's process. It starts in the order's folder, and keeps its own files in agent/."""

import encodings.idna  # noqa: F401  (now, since the job's setup may replace this Python)
import fcntl
import json
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Download, Entry, total_bytes
from gpusched.files import ensure_content
from gpusched.remote.agent.delivery import Delivery
from gpusched.remote.agent.download import Downloader
from gpusched.remote.agent.http import RequestFailed
from gpusched.remote.agent.messages import Record, Status, Uploads
from gpusched.remote.agent.sender import Sender
from gpusched.text import one_line

FOLDER = Path("agent")
_REPORT_EVERY_S = 0.25
_FIRST_TRIES = 3
_LONGEST_WAIT_TO_START_S = 86400


class Agent:
    def __init__(self) -> None:
        self._plan = json.loads((FOLDER / "plan").read_bytes())
        self._status, self._tracker = Status(), Tracker()
        self._sender = Sender(FOLDER / "urls", self._tracker, self._plan["longest_pause_s"])
        self._reporting = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._keep_reporting, daemon=True).start()
        uploads = self._plan["uploads"] and Uploads(**self._plan["uploads"])
        self._status.is_uploading = bool(uploads) and self._reaches_the_store()
        self._download()
        self._report()
        with suppress(OSError):
            (FOLDER / "ready").touch()
        if self._status.is_uploading and self._await_start():
            Delivery(uploads, self._sender, self._tracker, self._status).run()
        self._report()

    def _reaches_the_store(self) -> bool:
        data = json.dumps(asdict(Record())).encode()
        try:
            self._sender.put(
                lambda urls: urls.record, lambda: [data], len(data), tries=_FIRST_TRIES
            )
        except RequestFailed:
            return False
        return True

    def _download(self) -> None:
        plan, status, began = self._plan, self._status, time.monotonic()
        files = [Entry(*each) for each in plan["files"]]
        downloads = {blob: Download(*each) for blob, each in plan["downloads"].items()}
        downloader = Downloader(FOLDER, files, downloads, self._tracker, plan["patience_s"])
        with self._tracker.tracking(f"downloading {plan['what']}", total_bytes(files)):
            done = downloader.run()
        ensure_content(FOLDER / "downloaded", json.dumps(done).encode())
        status.record.received = downloader.received
        status.download_mbps = downloader.received * 8e-6 / max(time.monotonic() - began, 1e-3)
        status.download_error = next(map(one_line, downloader.failed.values()), None)
        status.is_downloading = False

    def _await_start(self) -> bool:
        give_up_at = time.monotonic() + _LONGEST_WAIT_TO_START_S
        while not os.path.exists("claim"):
            if os.path.exists("stop") or time.monotonic() > give_up_at:
                return False
            time.sleep(0.1)
        return True

    def _keep_reporting(self) -> None:
        while FOLDER.exists() and not os.path.exists("ended"):
            self._report()
            time.sleep(_REPORT_EVERY_S)
        os._exit(0)

    def _report(self) -> None:
        with self._reporting, suppress(OSError):
            sender, error = self._sender, self._sender.error
            status = replace(
                self._status,
                record=replace(self._status.record, sent=sender.sent),
                progress=self._tracker.read(),
                error=one_line(str(error)) if error else None,
                is_denied=bool(error and error.is_denied),
                failing_s=round(time.monotonic() - sender.failing_since, 1) if error else 0,
            )
            ensure_content(FOLDER / "status", json.dumps(asdict(status)).encode())


def main() -> None:
    # A machine that shuts down signals every process, and there may be time for a last save.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Agent().run()
