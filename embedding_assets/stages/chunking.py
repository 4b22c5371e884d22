"""Adds the fields under `chunks:` to a shard's samples, while its manifest is built."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import ChunkedSample, Sample, Span
from embedding_assets.encoders import checkpoints
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.traits import tokenizer_folder, traits_of
from embedding_assets.serving.catalog import Catalog

if TYPE_CHECKING:
    from embedding_assets.chunks.splitter import Splitter

_BETWEEN_CANDIDATES = "\n\n"
"""Joins a field's candidate texts. Spans are offsets into the joined text."""


class _Rules(NamedTuple):
    """All that decides where one field's chunks end, besides its options."""

    checkpoint: Checkpoint
    """The model whose tokenizer counts the tokens."""
    folder: str
    prefixes: list[str]
    lower_case: bool


class Chunker:
    """Splits the samples' texts into chunks.

    A tokenizer is loaded only for a text that the last manifest did not have.
    """

    def __init__(self, models: Catalog) -> None:
        self._models, self._spec = models, models.spec
        self._rules, self._splitter = cache(self._find_rules), cache(self._new_splitter)

    def fingerprints(self) -> dict[str, str]:
        """Return a digest for each field of chunks, which changes if its spans may."""
        found = {}
        for name, options in self._spec.chunks.items():
            checkpoint, *rest = self._rules(name)
            settings = options.code_version, options.settings("field", "tokenizer")
            found[name] = digest_of(settings, self._spec.cut_from(name), checkpoint.identity, rest)
        return found

    def _find_rules(self, name: str) -> _Rules:
        models, options = self._models, self._spec.chunks[name]
        encoders = [
            (encoder, models.checkpoint(column.encoder))
            for column, encoder in self._spec.columns.items()
            if column.field == name and isinstance(encoder, TextEncoder)
        ]
        for encoder, checkpoint in encoders:
            if options.max_tokens > (most := _longest_input(encoder, checkpoint) or 1 << 60):
                raise PipelineError(
                    f"chunks.{name}: {encoder.model!r} reads {most} tokens, so it would miss the "
                    f"end of longer chunks. Set `max_tokens: {most}`, or less."
                )
        same = (pair for pair in encoders if options.tokenizer in (None, pair[0].model))
        if (counter := next(same, None)) is None:
            assert options.tokenizer is not None
            found = checkpoints.resolve(options.tokenizer, None, [""], models.base, models.store)
            counter = TextEncoder(kind="transformers", model=options.tokenizer), found
        folder = tokenizer_folder(*counter) or ""
        if not counter[1].has(folder, "tokenizer.json"):
            raise PipelineError(
                f"chunks.{name}: {counter[0].model!r} has no tokenizer.json. Save one with "
                "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)`, and set "
                "`tokenizer: FOLDER`."
            )
        prefixes = {traits_of(*pair, keep=True).prefix(pair[0]) for pair in encoders} or {""}
        lower_case = traits_of(*counter, keep=True).needs_lower_case
        return _Rules(counter[1], folder, sorted(prefixes), lower_case)

    def _new_splitter(self, name: str) -> "Splitter":
        from tokenizers import Tokenizer

        from embedding_assets.chunks.splitter import Splitter

        checkpoint, folder, prefixes, lower_case = self._rules(name)
        tokenizer = Tokenizer.from_file(str(checkpoint.file(folder, "tokenizer.json")))
        return Splitter(self._spec.chunks[name], tokenizer, prefixes, lower_case=lower_case)

    def add(
        self,
        samples: list[Sample],
        earlier: Sequence[Sample],
        earlier_fingerprints: dict[str, str],
        check: Callable[[], None],
    ) -> None:
        """Replace each sample by one with its chunks. An unchanged text keeps its earlier spans."""
        samples[:] = chunked = list(map(ChunkedSample.of, samples))
        for name, fingerprint in self.fingerprints().items():
            field, known = self._spec.cut_from(name), dict[tuple[str, ...], list[Span]]()
            for old in earlier if earlier_fingerprints.get(name) == fingerprint else ():
                if spans := ChunkedSample.of(old).spans.get(name):
                    known[tuple(old.texts[field])] = spans
            for sample in chunked:
                texts = tuple(sample.texts[field] if sample.status == "kept" else ())
                if texts not in known:
                    check()
                    known[texts] = self._spans(name, texts)
                whole, sample.spans[name] = _BETWEEN_CANDIDATES.join(texts), known[texts]
                sample.texts[name] = [whole[start:end] for start, end in known[texts]]

    def _spans(self, name: str, texts: Sequence[str]) -> list[Span]:
        spans, offset = list[Span](), 0
        for text in texts:
            spans += [(offset + a, offset + b) for a, b in self._splitter(name).spans(text)]
            offset += len(text) + len(_BETWEEN_CANDIDATES)
        return spans


def _longest_input(encoder: TextEncoder, checkpoint: Checkpoint) -> int:
    """Return how many tokens the encoder reads of a text, or 0 if its files do not say."""

    def read() -> int:
        backbone, folder = (
            checkpoint.backbone(encoder.subfolder),
            tokenizer_folder(encoder, checkpoint),
        )
        limits = (
            checkpoint.read_json(backbone, "sentence_bert_config.json").get("max_seq_length"),
            checkpoint.read_json(folder or "", "tokenizer_config.json").get("model_max_length"),
            checkpoint.read_json(backbone, "config.json").get("max_position_embeddings"),
        )
        return int(min((limit for limit in limits if limit and 0 < limit < 1e6), default=0))

    return encoder.max_length or int(checkpoint.fact(("longest input", encoder.folders()), read))
