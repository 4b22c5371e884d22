"""Finds the spans of a text's chunks, with semantic-text-splitter and a model's tokenizer."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from semantic_text_splitter import TextSplitter
from tokenizers import Tokenizer

from embedding_assets.chunks.anchors import HEADING, pieces
from embedding_assets.chunks.options import Chunks
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Span

_REACH_FOR_A_TOKEN = 6
"""Characters of anchor reach for each token of `max_tokens`. This puts anchors about three chunks
of English apart."""
_NO_BREAK = re.compile(
    r"(?m)^#{1,6} [^\n]*+\s++"
    r"|^[^\n]{30,}+(?<![.!?:\u3002\uff01\uff1f])(?<![.!?:\u3002\uff01\uff1f]\r)\n(?=[ \t]*+[^\W\d])"
)
"""Matches a heading, or a line wrapped inside a sentence. No chunk should end after either."""
_AS_SPACES = {ord("\n"): "\u2000", ord("\r"): "\u2001"}
_AS_BREAKS = {ord(space): chr(code) for code, space in _AS_SPACES.items()}
_FEWEST_TOKENS = 4
_CODE_BLOCK = re.compile(r"(?ms)^(`{3,}+|~{3,}+)[^\n`]*+\n.*?(^\1|\Z)")


def _without_false_headings(text: str) -> str:
    """Return a text of the same length, in which no comment in code looks like a heading."""
    return _CODE_BLOCK.sub(lambda block: re.sub(r"(?m)^(#+) ", "\\1\t", block[0]), text)


class Splitter:
    """Splits a text into chunks of at most `max_tokens` tokens.

    A chunk ends at a heading if it can, or else at a paragraph, line, sentence or word.
    """

    def __init__(
        self, options: Chunks, tokenizer: Tokenizer, prefixes: Sequence[str], *, lower_case: bool
    ) -> None:
        """Every chunk leaves room for any one of `prefixes`. Give at least one prefix."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._options, self._tokenizer = options, tokenizer
        self._prefixes, self._lower_case = prefixes, lower_case
        self._tokens = lru_cache(256)(self._count_tokens)
        self._room = options.max_tokens - options.overlap
        if (least := self._tokens("") + _FEWEST_TOKENS) > self._room:
            raise PipelineError(
                "chunks: `max_tokens` leaves no room beside the special tokens, the prefix and "
                f"the overlap. Raise it to at least {least + options.overlap}."
            )
        # The library takes it that a text has no more tokens than bytes, so it counts no prefix.
        fixed = self._tokens("")
        self._plain, self._unwrapped = (
            TextSplitter.from_callback(count, self._room - fixed)
            for count in (
                lambda text: max(self._tokens(text) - fixed, 0),
                lambda text: max(self._tokens(text.translate(_AS_BREAKS)) - fixed, 0),
            )
        )

    def _count_tokens(self, text: str) -> int:
        inputs = (prefix + text for prefix in self._prefixes)
        return max(
            len(self._tokenizer.encode(t.lower() if self._lower_case else t)) for t in inputs
        )

    def spans(self, text: str) -> list[Span]:
        """Return the chunks' spans in order. Only white space between chunks is left out."""
        copy = _without_false_headings(text)
        found = [
            (start + left, start + right)
            for start, end in pieces(copy, _REACH_FOR_A_TOKEN * self._options.max_tokens)
            for left, right in self._by_sections(copy[start:end])
        ]
        if copy != text:  # The copy may have had fewer tokens.
            found = [part for span in found for part in self._fitting(text, *span)]
        found = [span for span in found if not text[slice(*span)].isspace()]
        if not self._options.overlap:
            return found
        return [*found[:1], *(self._with_overlap(text, *pair) for pair in pairwise(found))]

    def _by_sections(self, text: str) -> Iterator[Span]:
        """Join sections while they fit together, and split those that do not fit alone."""
        start, starts = 0, [match.start() for match in HEADING.finditer(text, 1)]
        for at, end in pairwise([*starts, len(text)]):
            is_bare_heading = "\n" not in (before := text[start:at].strip()) and before[:1] == "#"
            if not is_bare_heading and self._tokens(text[start:end].strip()) > self._room:
                yield from self._split(text, start, at)
                start = at
        yield from self._split(text, start, len(text))

    def _split(self, text: str, start: int, end: int) -> Iterator[Span]:
        """Yield the spans of the chunks of `text[start:end]`.

        semantic-text-splitter prefers any line break to a sentence's end. So it gets a copy of the
        text, in which rare spaces replace the line breaks that should not end a chunk.
        """
        part, splitter = text[start:end], self._plain
        if not any(space in part for space in _AS_SPACES.values()):
            part = _NO_BREAK.sub(lambda match: match[0].translate(_AS_SPACES), part)
            splitter = self._unwrapped
        for offset, chunk in splitter.chunk_indices(part):
            yield from self._fitting(text, start + offset, start + offset + len(chunk))

    def _fitting(self, text: str, start: int, end: int) -> Iterator[Span]:
        """Halve a chunk until its parts fit. The library does not count a short chunk's tokens, so
        it misses a chunk that has more tokens than bytes."""
        if end - start > 1 and self._tokens(text[start:end]) > self._room:
            yield from self._fitting(text, start, middle := (start + end) // 2)
            yield from self._fitting(text, middle, end)
        else:
            yield start, end

    def _with_overlap(self, text: str, before: Span, span: Span) -> Span:
        """Move a chunk's start back into the one before it, to a word's start if possible."""
        offsets = self._tokenizer.encode(text[slice(*before)], add_special_tokens=False).offsets
        starts = [before[0] + start for start, _ in offsets[1:][-self._options.overlap :]]
        starts = [at + text[at].isspace() for at in starts]  # A token may hold the space before it.
        words = [at for at in starts if text[at - 1].isspace()]
        for start in words or starts:
            if self._tokens(text[start : span[1]]) <= self._options.max_tokens:
                return start, span[1]
        return span
