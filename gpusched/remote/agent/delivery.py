"""Uploads a run's checkpoints while it runs, and its results when it ends. No worker is needed."""

import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from gpusched.artifacts.progress import Tracker
from gpusched.artifacts.trees import Entry
from gpusched.files import read_or_empty
from gpusched.remote.agent.http import BLOCK, RequestFailed
from gpusched.remote.agent.messages import (
    CHECKPOINT_PARTS,
    LOG_STARTS,
    OUTPUT_PARTS,
    Instructions,
    Record,
    Save,
    Status,
    Uploads,
    Urls,
)
from gpusched.remote.agent.outbox import LocalSource, Outbox
from gpusched.remote.agent.sender import Sender
from gpusched.remote.checkpoints.pull import pull_checkpoint
from gpusched.remote.errors import InvalidResponse, RemoteError
from gpusched.remote.outputs import pull_outputs
from gpusched.remote.run import Output, Run
from gpusched.remote.run_status import MAX_METRICS_BYTES, RunStatus, parse_status
from gpusched.text import one_line

_NAP_S = 0.2
_MOST_NAMES = 5
_IDLE_LOG_BYTES_PER_S = 10_000  # spent on sending the log's last piece again


def _number_in(name: str) -> int | None:
    text = read_or_empty(Path(name)).strip()
    return int(text) if text.isdigit() else None


def _exit() -> RunStatus | None:
    record = read_or_empty(Path("exit"))
    return parse_status(b"lost", b"", record, b"") if record else None


def _has_succeeded() -> bool:
    return (ended := _exit()) is not None and ended.has_succeeded


class Delivery:
    """Works in the order's folder."""

    def __init__(self, plan: Uploads, sender: Sender, tracker: Tracker, status: Status) -> None:
        self._plan, self._sender, self._status = plan, sender, status
        self._run = Run(
            command="",
            outputs=[Output(*each) for each in plan.outputs],
            checkpoint=plan.checkpoint,
            checkpoint_marker=plan.checkpoint_marker,
            checkpoint_quiet_s=plan.checkpoint_quiet_s,
        )
        self._outputs, self._checkpoints = (
            Outbox(parts, sender.put_part, tracker, plan.max_bytes)
            for parts in (range(OUTPUT_PARTS), range(OUTPUT_PARTS, OUTPUT_PARTS + CHECKPOINT_PARTS))
        )
        self._pointer = "restored"
        self._checkpoints.commit(self._pointer, [Entry(*each) for each in plan.restored])
        self._publishing = threading.Lock()  # so that an older record never follows a newer one
        self._delivered = threading.Event()
        self._log_due_at = 0.0

    @property
    def _record(self) -> Record:
        return self._status.record

    def _instructions(self) -> Instructions:
        return Instructions(**json.loads(read_or_empty(Path("agent/instructions")) or "{}"))

    def run(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        self._sender.is_unwanted = _has_succeeded
        ended = self._save_until_exit()
        self._sender.is_unwanted = lambda: False
        self._record.exit = Path("exit").read_text()
        threading.Thread(target=self._hold_off_dead_man, daemon=True).start()
        self._publish()
        if self._plan.checkpoint and not ended.has_succeeded:
            self._save(settled=ended.is_clean and not ended.exit_code)
        is_complete = self._upload_outputs(ended)
        self._publish(is_final=True)
        with suppress(OSError):  # the dead-man switch acts later even so
            Path("delivered").touch()
            if (ended.has_succeeded and is_complete) or not self._plan.keeps_on_failure:
                time.sleep(self._plan.linger_s)
                Path("overdue").touch()

    def _save_until_exit(self) -> RunStatus:
        plan, had_last_chance = self._plan, False
        due_at = time.monotonic() + plan.checkpoint_every_s
        while (ended := _exit()) is None:
            is_asked = not self._status.has_saved_now and self._instructions().save_now
            is_last_chance = self._is_near_its_limit()
            is_due = time.monotonic() >= due_at or (is_last_chance and not had_last_chance)
            if plan.checkpoint and (is_due or is_asked):
                wait_s = self._save(settled=False)
                due_at = time.monotonic() + wait_s
            self._status.has_saved_now |= is_asked
            had_last_chance = is_last_chance
            time.sleep(_NAP_S)
        return ended

    def _elapsed_s(self) -> float:
        ended = _exit()
        return ended.elapsed_s if ended else (_number_in("run/elapsed") or 0) / 100

    def _is_near_its_limit(self) -> bool:
        limit_s = _number_in("limit") or self._plan.limit_s or math.inf
        return self._elapsed_s() >= limit_s - min(self._plan.wind_down_s, limit_s / 4)

    def _save(self, *, settled: bool) -> float:
        """Returns how long to wait before the next try."""
        plan, outbox, elapsed_s = self._plan, self._checkpoints, self._elapsed_s()
        sequence = self._record.sequence + 1
        try:
            source = LocalSource(self._run, outbox)
            pulled = pull_checkpoint(source, outbox, "", self._pointer, settled)
            adopted = self._instructions().adopted
            part = outbox.publish(pulled.pointer, sequence, adopted) if pulled.pointer else None
        except RemoteError as error:
            outbox.discard("")
            self._record.problem = one_line(f"the transfer failed ({error})")
            return plan.checkpoint_retry_s
        self._run = replace(self._run, awaited_save=pulled.awaited_save)
        with self._publishing:
            record = self._record
            record.problem = pulled.why_unsaved and one_line(pulled.why_unsaved)
            record.refused = list(map(one_line, pulled.refused[:_MOST_NAMES]))
            if pulled.pointer:
                self._pointer, self._log_due_at = pulled.pointer, 0
                record.sequence, record.checkpoint, record.moved_bytes = (
                    sequence,
                    part,
                    pulled.bytes,
                )
            if pulled.save:
                facts = pulled.is_certain, pulled.is_first_file, pulled.has_other_outputs
                ran_s = max(elapsed_s - pulled.age_s, 0)
                record.save = Save(one_line(pulled.save), sequence, ran_s, *facts)
        if pulled.pointer:
            self._publish()
        return pulled.next_pull_s(plan.checkpoint_every_s, plan.checkpoint_retry_s)

    def _upload_outputs(self, ended: RunStatus) -> bool:
        """Returns whether none is missing."""
        is_stopped = ended.cause in ("stopped", "time")
        is_last = not self._instructions().skip_outputs if is_stopped else self._plan.is_last_try
        if not ended.has_succeeded and not (is_last and ended.phase == "exited"):
            return False
        record, outbox = self._record, self._outputs
        record.has_looked_for_outputs = True
        try:
            pulled = pull_outputs(LocalSource(self._run, outbox), outbox, "")
        except InvalidResponse as error:  # over a limit; any other error leaves it to a worker
            record.outputs_problem = one_line(str(error))
            return False
        record.outputs_refused = list(map(one_line, pulled.refused[:_MOST_NAMES]))
        record.outputs = outbox.publish(pulled.pointer, 1, 0) if pulled.pointer else None
        return not pulled.missing

    def _beat(self) -> None:
        """The record's date shows how long the machine lived, if it is lost."""
        while not self._delivered.wait(self._plan.heartbeat_s):
            with suppress(RequestFailed):
                self._publish(tries=1)

    def _publish(self, *, is_final: bool = False, tries: int | None = None) -> None:
        with self._publishing:
            if self._delivered.is_set():
                return
            record = self._record
            if record.exit or time.monotonic() >= self._log_due_at:
                self._upload_log(tries)
                self._upload_metrics(tries)
            record.activity = one_line(read_or_empty(Path("run/activity")))
            record.elapsed_s, record.sent = self._elapsed_s(), self._sender.sent
            data = json.dumps(asdict(record)).encode()
            self._sender.put(
                lambda urls: urls.result if is_final else urls.record,
                lambda: [data],
                len(data),
                tries=tries,
            )
            if is_final:
                self._delivered.set()

    def _upload_log(self, tries: int | None) -> None:
        """Only the pieces that hold something which no worker has stored."""
        first = _number_in("log-start") or 0
        with suppress(FileNotFoundError), open("log", "rb") as file:
            size = min(os.fstat(file.fileno()).st_size - first, self._plan.max_log_bytes)
            known = max(self._record.log_bytes, self._instructions().log_offset)
            for number, (start, limit) in enumerate(pairwise(LOG_STARTS)):
                if (end := min(limit, size)) <= max(known, start):
                    continue
                chunks = partial(_blocks, file.fileno(), first + start, first + end)
                self._sender.put(partial(_log_url, number), chunks, end - start, tries=tries)
                self._record.log_bytes = end
                self._log_due_at = time.monotonic() + (end - start) / _IDLE_LOG_BYTES_PER_S

    def _upload_metrics(self, tries: int | None) -> None:
        """The end of the file, after a line that says where it begins."""
        path = Path("run/metrics")
        if not path.is_file() or (size := path.stat().st_size) == self._record.metrics_bytes:
            return
        with path.open("rb") as file:
            start = file.seek(max(size - MAX_METRICS_BYTES, 0))
            data = b"%d\n" % start + file.read(size - start)
        self._sender.put(lambda urls: urls.metrics, lambda: [data], len(data), tries=tries)
        self._record.metrics_bytes = size
        self._log_due_at = (
            max(self._log_due_at, time.monotonic()) + len(data) / _IDLE_LOG_BYTES_PER_S
        )

    def _hold_off_dead_man(self) -> None:
        """For as long as uploads work. If they do not, the machine parks."""
        grace_s = self._plan.dead_man_grace_s
        while not self._delivered.is_set():
            if self._sender.error is None:
                with suppress(OSError), open("/proc/uptime") as uptime:
                    due = (float(uptime.read().split()[0]) + grace_s) * 100
                    descriptor = os.open("postponed", os.O_WRONLY | os.O_CREAT, 0o600)
                    os.write(descriptor, f"{due:<20.0f}\n".encode())
                    os.close(descriptor)
            self._delivered.wait(grace_s / 4)


def _log_url(number: int, urls: Urls) -> str:
    return urls.log[number]


def _blocks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    return (os.pread(descriptor, min(BLOCK, end - at), at) for at in range(start, end, BLOCK))
