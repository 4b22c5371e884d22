"""Slows the requests to a host that answers 429 and does not say how long to wait."""

import asyncio
import time

from embedding_assets.download.failures import PausedError

_SHORTEST_GAP, _LONGEST_WORKING_GAP, _LONGEST_GAP = 0.02, 1.0, 32.0
_PAUSE_SECONDS = 120


class Pace:
    """Spaces out the requests to one host. The gap between requests doubles until the host stops
    answering 429, and then slowly narrows."""

    def __init__(self) -> None:
        self._gap = self._working_gap = self._last_start = self._slowed = 0.0
        self._turns, self.answers = asyncio.Lock(), 0

    async def wait(self) -> None:
        async with self._turns:
            if self._gap > _LONGEST_GAP:  # The rest of its addresses are left to a later run.
                raise PausedError(_PAUSE_SECONDS)
            await asyncio.sleep(self._last_start + self._gap - time.monotonic())
            self._last_start = time.monotonic()

    def refused(self, sent: float) -> None:
        """Double the gap after a 429 for a request sent at the time `sent`. Of several requests
        that were in flight together, only the first 429 counts."""
        if sent > self._slowed:
            self._gap, self._slowed = max(2 * self._gap, _SHORTEST_GAP), time.monotonic()

    def answered(self) -> None:
        widest = min(max(1.25 * self._working_gap, _SHORTEST_GAP), _LONGEST_WORKING_GAP)
        self._gap = self._working_gap = 0.99 * min(self._gap, widest)
        self.answers += 1
