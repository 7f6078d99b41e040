"""Renews the leases of all the steps that are running in this process."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpusched.store import steps
from gpusched.store.database import Database

log = logging.getLogger(__name__)


@dataclass
class Lease:
    """`abort` is set once the token is lost, or `patience_s` after the order is asked to stop."""

    abort: threading.Event = field(default_factory=threading.Event)
    patience_s: float = float("inf")


class Leases:
    def __init__(self, database: Database, lease_s: float) -> None:
        self._database, self._lease_s = database, lease_s
        self._held: dict[tuple[steps.Model, str, int], Lease] = {}
        self._keeper = threading.Thread(target=self._keep, name="leases", daemon=True)
        self._starting = threading.Lock()

    @contextmanager
    def hold(self, model: steps.Model, row_id: str, token: int) -> Iterator[Lease]:
        with self._starting:
            if self._keeper.ident is None:
                self._keeper.start()
        lease = self._held[model, row_id, token] = Lease()
        try:
            yield lease
        finally:
            del self._held[model, row_id, token]

    def _keep(self) -> None:
        while True:
            time.sleep(self._lease_s / 4)
            if held := self._held.copy():
                try:
                    self._renew(held)
                except Exception as error:  # without this thread no long step could ever end
                    log.warning("leases were not renewed: %s", error)

    def _renew(self, held: dict[tuple[steps.Model, str, int], Lease]) -> None:
        for model in {key[0] for key in held}:
            leases = {key[1:]: lease for key, lease in held.items() if key[0] is model}
            with self._database.write() as session:
                now = self._database.now()
                kept = steps.renew_leases(session, model, list(leases), now + self._lease_s)
            for key, lease in leases.items():
                asked_at = kept.get(key)
                if key not in kept or (asked_at and now >= asked_at + lease.patience_s):
                    lease.abort.set()
