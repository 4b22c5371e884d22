"""What a host asks of a crawler, in `X-Robots-Tag` and `Retry-After`."""

import time
from collections.abc import Iterable
from email.utils import parsedate_to_datetime

AGENT = "embedding-assets"

_OPT_OUTS = ("noai", "noimageai", "noindex", "noimageindex", "none")
_WITH_A_VALUE = ("max-snippet", "max-image-preview", "max-video-preview", "unavailable_after")
_LONGEST_WAIT = 24 * 3600


def opt_out(headers: Iterable[str]) -> str:
    """The first directive that bars us, or nothing. `name:` aims those after it at one agent."""
    for header in headers:
        agent = AGENT
        for part in header.lower().split(","):
            name, colon, directive = (text.strip() for text in part.rpartition(":"))
            # The time in `unavailable_after` has colons too.
            if colon and name not in _WITH_A_VALUE and " " not in name and ":" not in name:
                agent = name
            is_ours = agent in (AGENT, "*", "robots") and name not in _WITH_A_VALUE
            if is_ours and directive in _OPT_OUTS:
                return directive
    return ""


def retry_after(header: str) -> float:
    """In seconds from now."""
    try:
        is_seconds = header.strip().isdigit()
        wait = (
            int(header) if is_seconds else parsedate_to_datetime(header).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _LONGEST_WAIT)
