"""Parses the `Retry-After` and `RateLimit` headers, in which a server asks a client to wait."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

_LONGEST_WAIT = 24 * 3600


def wait_asked_for(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait from now, at most a day, or 0 if the headers ask for no wait."""
    wait, text = 0.0, headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if text.isdigit():
            wait = float(text)
        elif text:
            moment = parsedate_to_datetime(text)  # Every date in HTTP is in GMT, said or not.
            wait = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    if not text:
        policies = headers.get("RateLimit", "").split(",")
        used_up = (p for p in policies if not re.search(r";\s*r=[1-9]", p))
        resets = (
            found[1] for p in used_up if (found := re.search(r"\b(?:t|reset)=([0-9]{1,9})", p))
        )
        wait = max(map(int, resets), default=0)
    return min(max(wait, 0), _LONGEST_WAIT)
