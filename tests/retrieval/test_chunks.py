"""Where chunks end, and what an edit costs."""

import random
import textwrap
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer

from embedding_assets.chunks.options import Chunks
from embedding_assets.chunks.splitter import Splitter
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text
from tests.kit.project import computed
from tests.retrieval.kit import Documents, parquet_rows, prose, sentence

_CHANCE = random.Random(0)
TEXTS = {
    "prose": prose(0, 60),
    "CRLF": prose(1, 30).replace("\n", "\r\n"),
    "CJK": "".join(
        chr(_CHANCE.randint(0x4E00, 0x9000)) + "。" * (n % 17 == 0) for n in range(3000)
    ),
    "emoji": "👩‍👩‍👧‍👦 a family, 🇫🇷 a flag. " * 150,
    "no spaces": "".join(_CHANCE.choices("abcdef", k=5000)),
    "one letter": "a" * 5000,
    "headings": "".join(f"## Part {n}\n\n{prose(n, n % 4 + 1)}\n" for n in range(30)),
    "rare spaces": prose(2, 20).replace("fox ", "fox\u2000"),
}


@pytest.fixture
def splitter(models):
    def make(**options):
        tokenizer = Tokenizer.from_file(f"{models.bert}/tokenizer.json")
        tokenizer.enable_truncation(10)  # Many published tokenizers are saved so.
        return Splitter(
            Chunks(**{"max_tokens": 64, **options}), tokenizer, ["p: "], lower_case=False
        )

    return make


@pytest.mark.parametrize("overlap", [0, 12])
@pytest.mark.parametrize("name", TEXTS)
def test_chunks_cover_the_text_and_fit_with_their_prefix(splitter, models, name, overlap):
    text = TEXTS[name]
    spans, covered = splitter(overlap=overlap).spans(text), np.zeros(len(text), int)
    for start, end in spans:
        covered[start:end] += 1
        assert len(reference.tokenizer(models.bert)(f"p: {text[start:end]}")["input_ids"]) <= 64
    assert all(times or letter.isspace() for times, letter in zip(covered, text, strict=True))
    shared = [max(0, before[1] - after[0]) for before, after in pairwise(spans)]
    assert max(shared) <= 2 * overlap
    assert sum(map(bool, shared)) >= len(shared) * 0.8 * bool(overlap)
    assert len(spans) < len(text) / 20


def test_chunks_end_at_sentences_also_in_wrapped_text_and_never_after_a_heading(splitter):
    chance = random.Random(1)
    paragraphs = (" ".join(sentence(chance) for _ in range(9)) for _ in range(20))
    text = "".join(f"# Part {n}\n\n{textwrap.fill(p, 40)}\n\n" for n, p in enumerate(paragraphs))
    chunks = [text[start:end] for start, end in splitter().spans(text)]
    assert all(chunk.endswith(".") for chunk in chunks)
    assert sum(chunk.startswith("# Part") for chunk in chunks) == 20


def test_a_comment_in_a_code_block_is_no_heading(splitter):
    block = "```sh\nls\n# then\npwd\n```"
    text = "".join(
        f"# Part {n}\n\nSome words that come before code {n}.\n\n{block}\n\n" for n in "abcdef"
    )
    chunks = [text[start:end] for start, end in splitter(max_tokens=52).spans(text)]
    assert sum(block in chunk for chunk in chunks) == 6


@pytest.mark.parametrize("between", [" ", "\n\n"])
def test_an_insertion_changes_only_the_chunks_near_it(splitter, between):
    """Sentences of one length are the worst case: plain filling would shift every later chunk."""
    lines, split = [f"Line {n:04d} ends." for n in range(1500)], splitter().spans

    def chunks(lines):
        text = between.join(lines)
        return {text[start:end] for start, end in split(text)}

    before = chunks(lines)
    for at in (0, 333, 900):
        assert len(chunks([*lines[:at], "A new one here.", *lines[at:]]) - before) <= 20
    assert len(before) > 450


def mean_vector(model, text):
    inputs = reference.tokenizer(model)(text, return_tensors="pt")
    return reference.model(model)(**inputs)[0][0].mean(0).numpy()


@pytest.mark.parametrize("kind", ["parquet", "huggingface"])
def test_each_chunk_is_a_row_with_its_span_and_its_own_vector(tmp_path, models, kind):
    docs = Documents(tmp_path, models, 2, kind=kind)
    docs.write("docs/crlf.txt", b"\xef\xbb\xbf" + prose(9).replace("\n", "\r\n").encode())
    docs.write("docs/cjk.txt", TEXTS["CJK"][:200] + "😀")
    assert computed(docs.plan()) == computed(docs.run()) == {"it/passage": 4}

    rows = parquet_rows(docs / "out")
    assert list(rows[0]) == ["key", "item", "passage", "start", "end", "vector"]
    for key in ("0.md", "1.md", "crlf.txt", "cjk.txt"):
        text, own = (
            (docs / "docs" / key).read_text("utf-8-sig"),
            [r for r in rows if r["key"] == key],
        )
        assert [row["item"] for row in own] == list(range(len(own)))
        assert "".join("".join(row["passage"] for row in own).split()) == "".join(text.split())
        for row in own:
            assert text[row["start"] : row["end"]] == row["passage"]
            assert_close(
                np.float32(row["vector"]), mean_vector(models.bert, "p: " + row["passage"])
            )

    docs.write("docs/1.md", prose(1) + "\nOne more sentence at the end, which is quite long.")
    docs.run()
    assert parquet_rows(docs / "out") != rows


def test_an_edit_encodes_a_few_chunks_and_cuts_no_other_text_again(tmp_path, models, monkeypatch):
    docs = Documents(tmp_path, models)
    docs.write("docs/1.md", text := prose(1, 80))
    docs.run()
    segments, cut, spans = set((docs / "store/embeddings").rglob("*.h5")), [], Splitter.spans
    monkeypatch.setattr(Splitter, "spans", lambda self, text: cut.append(text) or spans(self, text))

    docs.write("docs/1.md", edited := text[:2000] + " and more words " + text[2000:])
    (docs / "docs/3.md").rename(docs / "docs/moved.md")
    assert computed(docs.run()) == {"it/passage": 1}

    assert cut == [edited]
    [new] = set((docs / "store/embeddings").rglob("*.h5")) - segments
    with docs.graph() as graph, graph.dataset.open("00000") as shard:
        facts = shard.column(next(iter(graph.spec.columns))).header.facts
    assert facts.segments[new.name].rows <= 6
    assert facts.items > 90


def test_a_table_is_chunked_too_and_a_filter_drops_single_chunks(tmp_path, models):
    docs = Documents(tmp_path, models, 0)
    long = "A first sentence that is long enough to fill up one chunk. Short."
    docs.write(
        "rows.csv",
        csv_text([{"id": "a", "body": long, "title": "T"}, {"id": "b", "body": "", "title": "U"}]),
    )
    texts = {"text": "body", "title": "title"}
    docs.configure(
        source={"kind": "table", "path": "rows.csv", "key": "id", "texts": texts},
        filters=[{"kind": "text_length", "field": "passage", "max": 10}],
    ).run()
    [row] = parquet_rows(docs / "out")
    assert (row["item"], row["passage"], row["start"], row["title"]) == (1, "Short.", 59, "T")
    assert (row["text_length"], docs.outcomes()["b"]) == (6, ("filtered", "no_text"))
    assert docs.data().table()["passage"].tolist() == [[long[:58], "Short."], []]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_tokens": 65}, "reads 64 tokens, so it would miss the end"),
        ({"max_tokens": 6}, "Raise it to at least 9"),
        ({"overlap": 40}, "at most half of `max_tokens`"),
        ({"field": "body"}, "unknown text field 'body'"),
    ],
)
def test_chunks_that_cannot_work_are_refused(tmp_path, models, change, message):
    docs = Documents(tmp_path, models, 1)
    docs.spec["chunks"]["passage"] |= change
    call = docs.configure().cli("plan")
    assert call.status == 2
    assert message in call.err


def test_the_summary_counts_the_chunks_that_were_encoded(project, models):
    docs = Documents(project.root, models, count=1)
    out = docs.cli("run").out
    passages = {row["passage"] for row in parquet_rows(docs / "out")}
    assert f"1 computed, 0 reused ({len(passages)} new chunks)" in out
