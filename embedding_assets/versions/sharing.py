"""Two pipeline files that have one name and one store."""

from pathlib import Path

from embedding_assets.scan.signature import LastScan
from embedding_assets.versions.history import History


def last_run_by_another(history: History) -> Path | None:
    """The other file, if the store's present tables may be its results and not ours."""
    scan, latest = LastScan.of(history.store), next(iter(history), None)
    runs = [(scan.file, scan.pipeline), *([(latest.file, latest.digest)] if latest else [])]
    files = (file for file, digest in runs if file and digest != history.pipeline.digest)
    return next(filter(None, map(history.other_file, files)), None)


def sharing_warning(history: History, other: Path, consequence: str) -> str:
    if not history.is_used_by(other):
        return f"{other} ran last in this store, and no longer uses it. {consequence}"
    return (
        f"{other} has the same name and store as {history.pipeline.file}, and ran last. "
        f"{consequence} Give one of them a `store:` of its own, with this store under `reuse:`."
    )
