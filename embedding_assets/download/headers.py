"""Reads the `X-Robots-Tag` header, with which a host opts out of crawling."""

from collections.abc import Iterable

AGENT = "embedding-assets"

_OPT_OUTS = ("noai", "noimageai", "noindex", "noimageindex", "none")
_WITH_A_VALUE = ("max-snippet", "max-image-preview", "max-video-preview", "unavailable_after")


def opt_out(headers: Iterable[str]) -> str:
    """Return the first opt-out directive that applies to our user agent, or "" if none does.

    A prefix such as `googlebot:` limits the directives after it to that agent.
    """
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
