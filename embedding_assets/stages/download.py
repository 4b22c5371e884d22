"""The `downloaded_images` stage: fetches a shard's web addresses once, and stores the bytes."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import ImageRef, Sample, field_and_number
from embedding_assets.download import failures
from embedding_assets.download.content import hex_digest
from embedding_assets.download.downloader import Downloader
from embedding_assets.download.options import DownloadOptions
from embedding_assets.download.placeholders import Placeholders
from embedding_assets.download.shard import ShardDownload
from embedding_assets.download.stored import StoredDownloads
from embedding_assets.filters.base import FilterContext
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import BuildStats, Stage, Table
from embedding_assets.stages.gates import gates_without
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.decisions import Decision
from embedding_assets.store.downloads import (
    Download,
    DownloadFacts,
    DownloadUpdate,
    Request,
    Round,
    read_downloads,
    still_stored,
)
from embedding_assets.store.erasure import Erased
from embedding_assets.store.packs import PackReader
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import ListingFacts, read_samples, samples_if_any

_SHARDS_ASKED, _ADDRESSES_ASKED = 8, 4
"""How many shards, and addresses of each, are tried before the network is taken to be down."""


class DownloadStage(Stage):
    """Downloads the files at a shard's web addresses, and records why any address failed."""

    code_version = 1
    formats = ("file",)
    description = (
        "One row for each web address of the shard: where the store keeps its bytes, or why there "
        "are none. Each is fetched once. Later runs try a transient failure again."
    )

    def __init__(
        self,
        spec: Spec,
        dataset: DatasetReader,
        context: FilterContext,
        erased: Erased,
        threads: int,
    ) -> None:
        super().__init__("downloaded_images", dataset, [], [Table.DOWNLOADS])
        options = self._options = spec.download or DownloadOptions()
        self._spec, self._context, self._erased = spec, context, erased
        later = [f.name for f in spec.fields if f.is_media or f.column or f.name in spec.chunks]
        self._gates = gates_without(spec.gates, spec.fields, later)
        self._needed_texts = [name for name in spec.needed_texts if name not in later]
        self._downloader, self._stored = Downloader(options, threads), StoredDownloads(self.store)

    def close(self) -> None:
        self._downloader.close()

    def settings(self) -> object:
        options, gates = self._options, [gate.fingerprint() for gate in self._gates]
        own = options.hash_column, options.max_side, options.policy, options.runs
        return self.code_version, own, gates, self._needed_texts

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        listing = tables.version_of(self.store.listing(partition))
        outside = [gate.outside_inputs(self._context) for gate in self._gates]
        round, lists = (
            Round.of(self.store, partition),
            self._spec.gate_lists() if self._gates else (),
        )
        return listing and digest_of(self.settings(), outside, listing, round, *lists)

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.store.downloads(partition), DownloadFacts)
        if header is None or header.inputs != inputs:
            return None
        sizes = (((self.store.packs / n).size() or 0, end) for n, end in header.facts.packs.items())
        whole = all(size >= end for size, end in sizes) and self._erased.covers(header.facts.erased)
        return digest_of(header.version, self._options.respect_opt_outs) if whole else None

    def facts(self, shard: str) -> DownloadFacts:
        header = tables.read_header(self.store.downloads(shard), DownloadFacts)
        return header.facts if header else DownloadFacts()

    def next_round(self, shard: str, *, everything: bool = False) -> Round | None:
        """Return the retry round that a run would start for the shard now, or None if none is due.

        With `everything`, lasting failures are due too.
        """
        facts = self.facts(shard)
        if everything:
            number = max(facts.round, Round.of(self.store, shard).number) + 1
            is_unfinished = tables.version_of(self.store.downloads(shard)) == ""
            return Round(number, number) if facts.failed or is_unfinished else None
        if not facts.to_retry or time.time() < facts.retry_at:
            return None
        round = Round.of(self.store, shard)
        return Round(facts.round + 1, round.of_all) if round.number <= facts.round else None

    def ask_for_retries(self, shards: Iterable[str], *, everything: bool = False) -> None:
        """Make the shards stale that have downloads to try again. Call it at the start of a run."""
        self.store.open()
        with self.store.cached_listings():
            for shard in shards:
                if round := self.next_round(shard, everything=everything):
                    self.store.write_json(self.store.download_round(shard), round)

    def _requests(self, sample: Sample) -> Iterator[tuple[str, Request]]:
        column, side = self._options.hash_column, self._options.max_side or 0
        for position, (field, ref) in enumerate(sample.images.items()):
            if ref.address and not ref.problem and sample.status == "kept":
                expected = sample.row.get(column) if column and not position else None
                digest = hex_digest(expected)
                is_video = field_and_number(field)[0] in self._spec.source.video_fields
                expected = "?" if digest is None else digest
                yield field, Request(ref.address, expected, 0 if is_video else side)

    def _needed(self, samples: Iterable[Sample]) -> dict[Request, None]:
        """Return the requests of the samples that pass every check that needs no image."""

        def is_admitted(sample: Sample) -> bool:
            decision = Decision.of(sample)
            for gate in () if self._spec.is_exempt_from_gates(sample.key) else self._gates:
                if decision.status == "kept":
                    gate.admit(sample, {}, decision)
            return decision.status == "kept" and all(sample.texts[f] for f in self._needed_texts)

        return {r: None for s in filter(is_admitted, samples) for _, r in self._requests(s)}

    def _valid(self, items: Iterable[Download]) -> list[Download]:
        """Leave out the erased images that are no longer excluded, so that they are fetched
        again."""
        return [item for item in items if not item.erased or item.erased in self._erased]

    def _elsewhere(self, requests: Collection[Request]) -> dict[str, list[Download]]:
        found = self._stored.find({request.url for request in requests}) if requests else {}
        return {url: self._valid(items) for url, items in found.items()}

    def _known(self, shard: str) -> list[Download]:
        """Return the shard's earlier downloads that are still valid.

        If the download receipt is lost, the manifest stands in, as an address may be dead by now.
        """
        with suppress(DamagedFileError):
            return self._valid(still_stored(self.store, read_downloads(self.store, shard).values()))
        items = [
            Download.of(request, ref, ref.original, "")
            for sample in samples_if_any(self.store.manifest(shard))
            for field, request in self._requests(sample)
            if (ref := sample.images[field]).digest
        ]
        return still_stored(self.store, items)

    def _is_due(self, item: Download | None, round: Round) -> bool:
        if item is None or not item.reason:
            return item is None
        if item.policy != self._options.policy or item.round < round.of_all:
            return True
        may_pass = 0 < item.transient_runs < self._options.runs
        return may_pass and item.round < round.number and time.time() >= item.not_before

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        partition = shard.name
        needed = self._needed(read_samples(self.store.listing(partition), ListingFacts)[0])
        update = DownloadUpdate(self.store, partition, self._known(partition))
        round, has_videos = Round.of(self.store, partition), bool(self._spec.source.video_fields)
        due = [request for request in needed if self._is_due(update.items.get(request), round)]
        work = ShardDownload(self._options, self._spec.limits, has_videos, update, round.number)

        def tick() -> None:
            stats.progress(work.requested, len(due))
            update.checkpoint()

        def get(requests: Collection[Request]) -> None:
            stored, packs, lacking = self._elsewhere(requests), PackReader(self.store.packs), []
            for request in requests:
                if request.url not in stored or not work.copy(request, stored[request.url], packs):
                    lacking.append(request)
                stats.check()
            try:
                work.fetch(lacking, self._downloader, tick)
            finally:
                update.checkpoint(now=True)

        with stats.clock.timing("read"):
            with self._stored.claiming(partition, due) as theirs:
                get([request for request in due if request not in theirs])
            for ended in set(theirs.values()):
                while not ended.wait(0.1):
                    tick()
            get(theirs)
            others = partial(self._some_addresses, partition)
            if warning := work.record_unanswered(self._downloader, others, tick):
                stats.warn(warning)
        with stats.clock.timing("write"):
            if not self._options.keep_placeholders:
                work.fail_placeholders(Placeholders(self.store))
            update.commit(inputs, needed, round.number, self._options.runs)
        stats.done = work.requested

    def shards_to_rebuild(self, shards: Sequence[str]) -> list[str]:
        """Return the shards to build again, because another shard has revealed a placeholder
        image."""
        return [] if self._options.keep_placeholders else Placeholders(self.store).spread(shards)

    def _some_addresses(self, own: str) -> list[str]:
        """Return a few addresses of different hosts, taken from all over the dataset."""
        shards, found = self.store.shards(), list[str]()
        for shard in {own, *shards[:: -(-len(shards) // _SHARDS_ASKED)], shards[-1]}:
            refs = (r for s in samples_if_any(self.store.listing(shard)) for r in s.images.values())
            by_host = {ref.address.split("/")[2]: ref.address for ref in refs if ref.address}
            found += islice(by_host.values(), _ADDRESSES_ASKED)
        return found

    def fill(self, shard: str, samples: Iterable[Sample]) -> None:
        """Give a listing's samples their stored images, or the reasons why they have none."""
        self._fill(samples, read_downloads(self.store, shard))

    def _fill(self, samples: Iterable[Sample], items: dict[Request, Download]) -> None:
        for sample in samples:
            for field, request in list(self._requests(sample)):
                if (item := items.get(request)) is None:
                    continue
                barred = item.opt_out and self._options.respect_opt_outs
                problem = str(failures.opted_out(item.opt_out)) if barred else ""
                sample.images[field] = ImageRef(item.url, problem=problem) if barred else item.ref

    def fill_for_a_plan(self, shard: str, samples: Sequence[Sample]) -> list[Request]:
        """Fill the samples as `fill` does, but without fetching. Return what a run would fetch.

        An image that is not stored yet gets a made-up digest.
        """
        items = {item.request: item for item in self._known(shard)}
        round = self.next_round(shard) or Round.of(self.store, shard)
        due = [r for r in self._needed(samples) if self._is_due(items.get(r), round)]
        stored, lacking = self._elsewhere(due), []
        for request in due:
            others = stored.get(request.url, [])
            same = next((item for item in others if item.request == request), None)
            items[request] = same or Download(*request, digest=digest_of(request))
            lacking += [request] * (not same and all(item.original for item in others))
        self._fill(samples, items)
        return lacking

    def metadata(self, partition: str) -> dict[str, Any]:
        facts = self.facts(partition)
        counts = {"downloaded": facts.downloaded, "failed": facts.failed}
        return counts | {"to try again": facts.to_retry, "bytes": facts.bytes}
