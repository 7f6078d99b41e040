"""Rate limits shared by all workers through the database."""

import time
from contextlib import suppress

from gpusched.errors import ServiceError
from gpusched.providers.base import RateLimited
from gpusched.providers.rate_limits import SearchQuota
from gpusched.store import coordination, markets
from gpusched.store.database import Database, NotWritable

# A call may book a turn this far ahead and wait for it, so that a paged listing can finish.
# Teardown books further ahead, which gives it the turns whenever there are too few.
PATIENCE_S = 2.5
URGENT_PATIENCE_S = 8
JITTER = 1.1  # two calls can reach the provider closer together than they left
NO_QUOTES = "no price can be confirmed before buying, since "


class SharedRateLimiter:
    def __init__(self, database: Database, scale: float) -> None:
        self._database, self._scale = database, scale

    def take(self, bucket: str, gap_s: float, *, urgent: bool = False) -> None:
        patience_s = URGENT_PATIENCE_S if urgent else PATIENCE_S
        try:
            wait_s = self._book(bucket, gap_s * self._scale * JITTER, patience_s)
        except NotWritable:  # machines must still be ended, so each caller keeps the gap alone
            wait_s = min(gap_s * self._scale * JITTER, patience_s)
        except ServiceError as error:
            raise RateLimited(str(error), PATIENCE_S) from None
        if wait_s > patience_s:
            raise RateLimited(f"waiting for the rate limit on {bucket}", wait_s)
        if wait_s > 0:
            time.sleep(wait_s)

    def _book(self, bucket: str, gap_s: float, patience_s: float) -> float:
        if not gap_s:
            with self._database.read() as session:
                return coordination.bucket_free_at(session, bucket) - self._database.now()
        with self._database.write() as session:
            limit = coordination.rate_limit(session, bucket)
            now = self._database.now()
            turn_at = max(limit.free_at, now)
            if turn_at - now <= patience_s:
                limit.free_at = turn_at + gap_s
        return turn_at - (now if turn_at - now > patience_s else self._database.now())

    def hold(self, bucket: str, seconds: float) -> None:
        with suppress(NotWritable), self._database.write() as session:
            limit = coordination.rate_limit(session, bucket)
            limit.free_at = max(limit.free_at, self._database.now() + seconds)

    def allowance(self, quota: str) -> SearchQuota | None:
        try:
            with self._database.read() as session:
                row = coordination.find_quota(session, quota)
                return SearchQuota(row.allowance, row.remaining, row.resets_at) if row else None
        except ServiceError as error:
            raise RateLimited(str(error), PATIENCE_S) from None

    def report(self, quota: str, allowance: SearchQuota) -> None:
        # The next reply states the quota again, so a lost report is no reason to fail a search.
        with suppress(ServiceError), self._database.write() as session:
            state = markets.state(session, quota.partition(":")[0])
            coordination.set_quota(
                session,
                quota,
                allowance.rows,
                allowance.remaining,
                allowance.resets_at,
            )
            if not allowance.remaining:
                state.paused_until = allowance.resets_at
                state.pause_reason = NO_QUOTES + allowance.in_words()
            elif "search quota is spent" in (state.pause_reason or ""):  # a new day, or a new key
                state.paused_until, state.pause_reason = 0, None
