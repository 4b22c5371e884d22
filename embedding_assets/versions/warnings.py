"""Warns when the stored results are behind the pipeline file, or are those of another file."""

from pathlib import Path

from embedding_assets.scan.signature import LastScan
from embedding_assets.store.store import is_earlier_copy
from embedding_assets.versions.history import History, options_of
from embedding_assets.versions.snapshot import Snapshot


def last_run_by_another(history: History) -> Path | None:
    """Return the other pipeline file whose results the store's present tables may be, if any."""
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


def warnings_on_latest(history: History) -> list[str]:
    """Return a warning if the latest version is behind the pipeline file or an unfinished run.

    This is for a command that takes the latest version because none was named.
    """
    version, pipeline = history.find(), history.pipeline
    then = {path: v for path, v in version.options.items() if not path.endswith(".commit")}
    if options_of(pipeline.spec) != then:
        cause = f"{pipeline.file} has changed"
    elif not last_run_by_another(history) and _was_overtaken(Snapshot(history.store, version)):
        cause = "A run has changed some shards, and not completed,"
    else:
        return []
    return [
        f"{cause} since version {version.number}, the latest. Run the pipeline to record a new one."
    ]


def _was_overtaken(snapshot: Snapshot) -> bool:
    with snapshot.cached_listings():
        return any(is_earlier_copy(table) for table, _ in snapshot.files())
