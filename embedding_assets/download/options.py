"""The `download:` section of a pipeline file."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import Options


class DownloadOptions(Options):
    """Lets a table name its images and videos by web addresses, which are then downloaded into the
    store."""

    hash_column: str | None = None
    """A source column with the MD5, SHA-1, SHA-256 or SHA-512 of the first image, in hex or base64.
    A download that does not match fails. A blank value is not checked."""
    max_side: PositiveInt | None = None
    """Shrink a larger image to this many pixels before it is stored, as an upright JPEG of quality
    95, or as a PNG if it has transparency. By default the original bytes are stored. Videos are
    never shrunk."""

    allow_private: bool = False
    """Also fetch from private and loopback addresses, such as a server on your own network."""
    respect_opt_outs: bool = True
    """Leave out an image whose `X-Robots-Tag` header has `noai`, `noimageai`, `noindex`,
    `noimageindex` or `none`."""
    keep_placeholders: bool = False
    """Keep a picture even if many unrelated addresses redirect to it."""
    contact: Annotated[str, Field(pattern=r"^[ -~]+$")] | None = None
    """An email address or a web page to add to the user agent, so that hosts can reach you."""
    max_bytes: PositiveInt = 50_000_000
    """The largest download, after any decompression."""
    max_redirects: NonNegativeInt = 5
    """The most redirects to follow for one address."""
    timeout_seconds: PositiveFloat = 20
    """The time allowed for one try, including its redirects."""

    tries: PositiveInt = 3
    """How often one run tries an address whose failure may pass."""
    backoff_seconds: NonNegativeFloat = 1
    """The pause before the second try. It doubles before each later try."""
    runs: PositiveInt = 3
    """How many runs try an address whose failure may pass."""

    connections: PositiveInt = 256
    """The most connections that a run has open. Divide it among the jobs of an array or Ray's
    actors."""
    connections_per_host: PositiveInt = 16
    """The most connections that a run has open to one host."""

    @property
    def policy(self) -> str:
        """A digest of the options that can make a download fail. A failed URL is tried again when
        this digest changes."""
        rules = self.allow_private, self.respect_opt_outs, self.max_bytes, self.max_redirects
        return digest_of(rules, self.timeout_seconds, *["placeholders"] * self.keep_placeholders)[
            :8
        ]
