"""The errors of a download, and which of them are transient and so worth a retry."""

from typing import Any

from embedding_assets.core.errors import SampleError

_UNANSWERED = ("download_dns", "download_connection", "download_timeout")
_TRANSIENT = (*_UNANSWERED, "download_rate_limited", "download_server_error", "download_cut_short")


class DownloadError(SampleError):
    """A URL gave no usable file. The error's code decides whether the failure is transient."""

    def __init__(self, code: str, detail: str, wait: float = 0) -> None:
        super().__init__(code, detail)
        self.is_transient = code in _TRANSIENT
        self.may_be_our_network = code in _UNANSWERED
        self.wait = wait
        """The seconds for which the host asked to be left alone."""
        self.pace: Any = None
        """The `Pace` of a host that is being slowed."""


class PausedError(DownloadError):
    """A URL was not requested, because its host asked for a pause. This uses up no try."""

    def __init__(self, wait: float) -> None:
        super().__init__("download_rate_limited", "its host asked for a pause", wait)


def of_status(status: int, wait: float) -> DownloadError:
    """Return the error for an HTTP status. `wait` is the pause that the host asked for."""
    if status == 429:
        code = "download_rate_limited"
    elif status == 408 or status >= 500:
        code = "download_server_error"
    else:
        code = "download_not_found" if status in (404, 410) else "download_refused"
    return DownloadError(code, f"HTTP {status}", wait)


def opted_out(directive: str) -> DownloadError:
    return DownloadError("download_opted_out", f"its host says X-Robots-Tag: {directive}")
