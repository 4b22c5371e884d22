"""Loads a tokenizer, and turns texts into token ids. Padding is a separate, later step."""

import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from typing import Any, cast

import numpy as np
import transformers
from tokenizers import normalizers

from embedding_assets.compute.batching import Prepared
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import TextOptions
from embedding_assets.encoders.traits import tokenizer_folder

PROBE_TEXTS = "two dogs run down a long road, and a cat sees them go. " * 6, "a red car", "an", "to"
"""Texts for testing a model when it loads.

Padding disturbs some models only at some lengths, and others are random only on a long text. The
last two texts have the same length, and leave room to pad at any `max_length`.
"""
_UNLIMITED = 1_000_000


def allow_sentencepiece() -> None:
    """Let transformers read a tokenizer that is only a SentencePiece file, as DeBERTa's is.

    sentencepiece 0.2.3 ships a schema that needs protobuf 7, which Dagster rules out. transformers
    has a copy of the same schema, but looks only for sentencepiece's.
    """
    name = "sentencepiece.sentencepiece_model_pb2"
    try:
        import_module(name)
    except Exception:  # protobuf's error for this differs by version.
        sys.modules[name] = import_module("transformers.utils.sentencepiece_model_pb2_new")


def load_tokenizer(options: TextOptions, checkpoint: Checkpoint) -> Any:
    # Given a folder with no tokenizer, transformers makes an empty one and says nothing.
    if (folder := tokenizer_folder(options, checkpoint)) is None:
        raise PipelineError(
            f"The model {options.model!r} has no tokenizer. Set `tokenizer_subfolder`, or, if it "
            "is an image model, list it under `image_embeddings`."
        )
    allow_sentencepiece()
    return transformers.AutoTokenizer.from_pretrained(
        checkpoint.folder() / folder, trust_remote_code=options.trust_remote_code
    )


def lower_case(tokenizer: Any) -> None:
    """Make a tokenizer lower-case its input, as Siglip2Tokenizer and sentence-transformers do."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _ids(tokenizer: Any, texts: list[str], limit: int) -> list[list[int]]:
    """Return each text's token ids, truncated to `limit`.

    If transformers only wraps the Rust tokenizer, just the first text goes through the wrapper,
    which sets the truncation. The other texts skip the wrapper and the offsets that it computes.
    """
    methods = (getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus"))
    only_wraps = all(m and m.__module__.startswith("transformers.tokenization_") for m in methods)
    backend = getattr(tokenizer, "backend_tokenizer", None) if only_wraps else None
    encoded = tokenizer(
        texts if backend is None else texts[:1],
        truncation=True,
        max_length=limit,
        return_attention_mask=False,
        return_token_type_ids=False,
    )
    rest = [] if backend is None else backend.encode_batch_fast(texts[1:])
    return [*encoded["input_ids"], *(encoding.ids for encoding in rest)]


def padded(rows: Sequence[list[int] | Exception], length: int, pad_id: int) -> Arrays:
    """Return `input_ids` and `attention_mask`, right-padded. Raise any row that is an error."""
    for row in rows:
        if isinstance(row, Exception):
            raise row
    lists = cast(Sequence[list[int]], rows)
    mask = np.arange(length) < np.fromiter(map(len, lists), int)[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(lists), np.int64)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def tokenize(tokenizer: Any, texts: list[str], max_length: int) -> list[Prepared]:
    """Return each text's token ids, truncated to `max_length` with the end token kept.

    A text that the tokenizer fails on gets the exception in place of its ids.
    """
    try:
        results = [Prepared(ids, len(ids)) for ids in _ids(tokenizer, texts, max_length + 1)]
    except Exception as error:
        if len(texts) == 1:
            return [Prepared(error, 1)]
        return [tokenize(tokenizer, [text], max_length)[0] for text in texts]
    long = [index for index, prepared in enumerate(results) if prepared.tokens > max_length]
    if long:
        cut = _ids(tokenizer, [texts[index] for index in long], max_length)
        for index, ids in zip(long, cut, strict=True):
            results[index] = Prepared(ids, len(ids), remark="truncated")
    return results


def longest_input(name: str, asked: int | None, usual: int, module: Any) -> int:
    """Return the most tokens to allow, and raise if `asked` is more than the model takes. `usual`
    is the tokenizer's limit, which may be a huge number that means none."""
    config = module.config
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _UNLIMITED
    table = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts on from its pad id.
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    if asked is None:
        return min(usual, positions) if min(usual, positions) < _UNLIMITED else 512
    if asked > positions and getattr(config, "position_biased_input", True):
        raise PipelineError(f"{name!r} takes up to {positions} tokens. Lower `max_length` to that.")
    return asked
