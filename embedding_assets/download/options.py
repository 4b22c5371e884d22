"""The `download:` section of a pipeline file."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import Options


class DownloadOptions(Options):
    hash_column: str | None = None
    """Holds the MD5, SHA-1, SHA-256 or SHA-512 of the first image, in hex or base64."""
    max_side: PositiveInt | None = None
    """A larger image is stored shrunk to this, in place of its original bytes."""

    allow_private: bool = False
    respect_opt_outs: bool = True
    keep_placeholders: bool = False
    """Keep a picture though many unrelated addresses redirect to it."""
    contact: Annotated[str, Field(pattern=r"^[ -~]+$")] | None = None
    """An address or a page, which the user agent gives to the hosts' owners."""
    max_bytes: PositiveInt = 50_000_000
    max_redirects: NonNegativeInt = 5
    timeout_seconds: PositiveFloat = 20
    """For one try, its redirects included."""

    tries: PositiveInt = 3
    """In one run, after a transient failure."""
    backoff_seconds: NonNegativeFloat = 1
    """About this long before the second try, and twice as long before each later one."""
    runs: PositiveInt = 3
    """How many runs try an address whose failure is transient."""

    connections: PositiveInt = 256
    connections_per_host: PositiveInt = 16

    @property
    def policy(self) -> str:
        """Stands for the options under which an address failed. Under others it is tried again."""
        rules = self.allow_private, self.respect_opt_outs, self.max_bytes, self.max_redirects
        return digest_of(rules, self.timeout_seconds, *["placeholders"] * self.keep_placeholders)[
            :8
        ]
