"""Whether a file's latest version is still what its user takes it for."""

from embedding_assets.store.store import is_earlier_copy
from embedding_assets.versions.history import History, options_of
from embedding_assets.versions.sharing import last_run_by_another
from embedding_assets.versions.snapshot import Snapshot


def warnings_on_latest(history: History) -> list[str]:
    """For a command that takes the latest version because none was named."""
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
    with snapshot.survey():
        return any(is_earlier_copy(table) for table, _ in snapshot.files())
