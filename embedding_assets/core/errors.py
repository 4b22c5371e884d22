"""The errors that every layer shares. Each message names a cause and a remedy."""

import difflib
import errno
from collections.abc import Iterable


class EmbeddingAssetsError(Exception):
    """An error that the user can fix. It is shown as one message, with no traceback."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the type and the message, whatever arguments a subclass takes."""
        return _with_message, (type(self), str(self))


def _with_message(kind: type[Exception], message: str) -> Exception:
    return kind.__new__(kind, message)


class NoRoomError(EmbeddingAssetsError):
    """The device's memory does not hold a model and one input."""


class DeviceError(EmbeddingAssetsError):
    """A device has failed, and cannot be used again by the same process."""


class OutputsChangedError(EmbeddingAssetsError):
    """A model no longer gives the values that are stored under its fingerprint."""


class ProcessEndedError(EmbeddingAssetsError):
    """A worker or a model server has died."""


class PipelineError(EmbeddingAssetsError):
    """The call or the pipeline file is wrong, so trying again cannot help."""


class DamagedFileError(EmbeddingAssetsError):
    """A stored file is not what was written."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} is missing or damaged. Run `embedding-assets verify` on the pipeline file, "
            "then run the pipeline to rebuild it."
        )


class SourceChangedError(EmbeddingAssetsError):
    """An image is no longer the one that the manifest describes."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} changed after the source was scanned. Run the pipeline again to take it in."
        )


class GoneImageError(SourceChangedError):
    """An image of a recorded version has changed or gone, and has no copy in the source."""

    def __init__(self, path: object, version: int) -> None:
        EmbeddingAssetsError.__init__(
            self,
            f"Version {version} had an image at {path}, which has changed or gone, and the last "
            "run found its bytes nowhere else. Put it back in the source.",
        )


class LostImageError(SourceChangedError, DamagedFileError):
    """An image that the store kept is missing. Readers treat it as a changed image."""

    def __init__(self, path: object) -> None:
        DamagedFileError.__init__(self, path)


class SampleError(EmbeddingAssetsError):
    """One sample cannot be used. The message, `code: detail`, becomes that sample's reason."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"{code}: {detail}")


def reason_code(reason: str) -> str:
    """Return the `code` of a `code: detail` reason. Samples are grouped by this code."""
    return reason.partition(":")[0]


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Return an error message for a name that is not in `choices`, suggesting the nearest one."""
    valid = list(choices)
    folded = {choice.casefold(): choice for choice in valid}
    near = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
    return f"unknown {what} {name!r}.{hint} Valid choices: {', '.join(valid) or 'none'}."


def install_hint(extra: str) -> str:
    return f"install the `{extra}` extra: pip install '.[{extra}]' in a clone of embedding-assets"


def is_transient(error: OSError) -> bool:
    """Return whether the call that raised `error` may succeed if it is retried in a moment."""
    return isinstance(error, ConnectionError | TimeoutError) or error.errno in {
        errno.EAGAIN,
        errno.EBUSY,
        errno.EIO,
        errno.EMFILE,
        errno.ENFILE,
        errno.ESTALE,
    }


def explain(error: OSError) -> EmbeddingAssetsError:
    """Convert an operating system error to an error that tells the user what to do."""
    where = f" at {error.filename}" if error.filename else ""
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        return EmbeddingAssetsError(
            f"The disk is full{where}. Free some space (`embedding-assets gc` may help) and run "
            "again; finished shards are kept."
        )
    check = (
        "the network and the server"
        if isinstance(error, ConnectionError)
        else "the path and its permissions"
    )
    return EmbeddingAssetsError(
        f"{error.strerror or error}{where}. Check {check}, then run again; "
        "finished shards are kept."
    )
