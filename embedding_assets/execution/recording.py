"""Records a version of the dataset, once every stage is fresh."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.options import HUB
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.summary import NothingUsableError, Summary, summarise
from embedding_assets.exports.packing import packing_of
from embedding_assets.scan.signature import LastScan
from embedding_assets.stages.base import WHOLE
from embedding_assets.store import tables
from embedding_assets.store.ledger import page_in
from embedding_assets.store.samples import ScanFacts
from embedding_assets.store.store import Store
from embedding_assets.versions.diff import KINDS, Diff
from embedding_assets.versions.history import History, Version, options_of
from embedding_assets.versions.snapshot import PAGE_SHARDS, LostVersionError


class _Draft(NamedTuple):
    version: Version
    pages: dict[str, Any]


def record_version(graph: Graph, state: Freshness, scan: LastScan, summary: Summary) -> None:
    """If the whole dataset is fresh, record a version unless it has one, and put it in `summary`.

    `scan` must be read before `state` is made, so that another job's later work is never mixed in.
    """
    store, shards, versions = graph.store, graph.store.shards(), []
    if not shards or scan.pipeline != graph.pipeline.digest:
        return
    for stage in graph.stages[::-1]:  # What is built last is the likeliest to be stale.
        for partition in [WHOLE] if stage.spans_shards else shards[::-1]:
            versions.append(state.version(stage, partition))
            if not versions[-1]:
                return
    options, history = _options(graph), History(graph.pipeline, store)
    digest = digest_of(options, tables.version_of(store.order), versions)
    latest = next(iter(history), None)
    if _is_ours(history, latest, digest) and latest and _has_its_pages(store, latest):
        summary.version = latest
        return
    with suppress(NothingUsableError, DamagedFileError):
        whole = summary if summary.shards == len(shards) else summarise(graph, state=state)
        whole.refuse_if_nothing_succeeded()
        draft = _draft(graph, options, digest, whole)
        if LastScan.of(store).id == scan.id:
            summary.version = _commit(history, draft)
            summary.is_new_version = summary.version is draft.version


def _is_ours(history: History, version: Version | None, state: str) -> bool:
    if version is None or version.erased:
        return False
    return version.state == state and not history.other_file(version.file)


def _has_its_pages(store: Store, version: Version) -> bool:
    return all(store.page(n).exists() for n in (*version.pages, *version.packings.values()))


def _options(graph: Graph) -> dict[str, Any]:
    options = options_of(graph.spec)
    for name in graph.spec.models:
        path = f"{graph.spec.section_of(name)}.{name}.commit"
        options[path] = graph.models.checkpoint(name).identity
    if graph.spec.source.path.startswith(HUB):
        options["source.commit"] = graph.pipeline.hub.commit(graph.spec.source.path)
    return options | graph.filter_commits()


def _draft(graph: Graph, options: dict[str, Any], state: str, summary: Summary) -> _Draft:
    store, spec, pipeline, shards = graph.store, graph.spec, graph.pipeline, graph.store.shards()
    pages: dict[str, Any] = {}

    def page(content: object) -> str:
        pages[name := digest_of(content)] = content
        return name

    homes = list(map(store.headers, spec.source.media_fields))
    homes += map(store.embeddings, spec.stored_columns)
    fingerprints = {home.relative_to(store.root): str(store.followed(home)) for home in homes}
    folders = ["manifest", "selection", *["selection/dataset"] * bool(spec.dataset_filters)]
    folders += [f"{home}/{fingerprint}" for home, fingerprint in fingerprints.items()]

    def id_of(folder: str, name: str) -> str:
        path = store.root / f"{folder}/{name}.parquet"
        return store.table_id(path, tables.header_of(path, tables.NoFacts))

    runs = (shards[start : start + PAGE_SHARDS] for start in range(0, len(shards), PAGE_SHARDS))
    version = Version(
        number=0,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        file=pipeline.place,
        text=pipeline.text,
        digest=pipeline.digest,
        state=state,
        options=options,
        models={
            name: {"model": encoder.model, "commit": graph.models.checkpoint(name).identity}
            for name, encoder in spec.models.items()
        },
        fields=[(f.name, f.modality, str(f.column) if f.column else None) for f in spec.fields],
        optional=spec.optional_fields,
        clips={name: spec.cut_from(name) for name in spec.clips},
        columns=list(map(str, spec.columns)),
        fingerprints=fingerprints,
        dataset_filters=[entry.label for entry in spec.dataset_filters],
        order=id_of("scan", "order"),
        shards=len(shards),
        pages=[page({f: [id_of(f, shard) for shard in run] for f in folders}) for run in runs],
        packings={
            stage.name: page(
                [page_in(parts) or page(parts) for parts in packing_of(stage.ledger(WHOLE))]
            )
            for stage in graph.exports
            if stage.export.is_packed
        },
        counts=summary.tally.counts(),
        source=tables.facts_of(store.order, ScanFacts).source,
    )
    return _Draft(version, pages)


def _commit(history: History, draft: _Draft) -> Version:
    """Write the version, unless another job has just recorded the same one, and return it.

    Pages are written first, so that a crash leaves no record that cannot be read.
    """
    store, (version, pages) = history.store, draft
    store.open()
    for name, content in pages.items():
        if not store.page(name).exists():
            store.write_json(store.page(name), content)
    with store.lock("versions"):
        latest = next(iter(history), None)
        if latest and _is_ours(history, latest, version.state) and _has_its_pages(store, latest):
            return latest
        version.number = max(history.numbers(), default=0) + 1
        version.changes = _changes(store, history.before(version), version)
        history.write(version)
    return version


def _changes(store: Store, old: Version | None, new: Version) -> dict[str, int] | None:
    try:
        kinds = (
            Counter(c.kind for c in Diff(store, old, new)) if old else {"added": new.counts["kept"]}
        )
    except LostVersionError:
        return None
    return {kind: kinds.get(kind, 0) for kind in KINDS}
