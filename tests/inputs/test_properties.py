"""Seeded properties of key escaping, path templates, table sniffing and stored columns."""

import csv
import gzip
import io
import tempfile
from contextlib import closing
from urllib.parse import quote, unquote

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from webdataset.tariterators import base_plus_ext

from embedding_assets.core.templates import Template
from embedding_assets.exports.webdataset import escape_key
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader
from embedding_assets.store.fields import ItemRequest
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store
from tests.inputs.scanning import scan_table


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(300)
@given(st.text(min_size=1) | st.text("a./%2E\\ _\n", min_size=1))
def test_an_escaped_key_is_one_name_to_webdataset_and_can_be_reversed(key):
    escaped = escape_key(key)
    assert base_plus_ext(f"{escaped}.dino.npy") == (escaped, "dino.npy")
    assert not set(escaped) & set("./\\\0")
    assert unquote(escaped) == key or len(quote(key, safe="").replace(".", "%2E")) > 220


VALUES = st.text("ab{}[]:/.é0", min_size=1, max_size=8)
BOUNDS = st.none() | st.integers(-9, 9)
PLACEHOLDERS = st.tuples(st.sampled_from(["id", "a b"]), st.none() | st.tuples(BOUNDS, BOUNDS))


@seeded(300)
@given(st.lists(VALUES | PLACEHOLDERS, max_size=6), VALUES, VALUES)
def test_a_template_fills_as_python_slices(pieces, first, second):
    row, text, expected = {"id": first, "a b": second}, "", ""
    for piece in pieces:
        if isinstance(piece, str):
            text += piece.replace("{", "{{").replace("}", "}}")
            expected += piece
        else:
            column, bounds = piece
            written = "[{}:{}]".format(*("" if b is None else b for b in bounds)) if bounds else ""
            text += f"{{{column}{written}}}"
            expected += row[column][slice(*bounds or [None])]
    assert Template(text).fill(row) == expected


CAPTIONS = st.lists(
    st.text("ab ,;|\t\"\n\r'é", max_size=12).filter(str.strip), min_size=1, max_size=6
)


@seeded(400)
@given(
    captions=CAPTIONS,
    columns=st.permutations(["id", "caption", "size"]),
    delimiter=st.sampled_from(",\t;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "My photos\r\n", "Photos, 2024\n\n"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_what_a_csv_writer_wrote_is_read_back_or_its_quotes_are_named(
    tmp_path, captions, columns, delimiter, quoting, encoding, title, pack
):
    rows = [{"id": f"0{n}", "caption": caption, "size": n} for n, caption in enumerate(captions)]
    file = io.StringIO()
    writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    content = pack((title + file.getvalue()).encode(encoding))

    named = {"encoding": encoding} if encoding == "cp1252" else {}  # Gibberish is not detected.
    found = scan_table(tmp_path, content, **named)
    if delimiter == "\t" and any("source.quoting: true" in w for w in found.warnings):
        found = scan_table(tmp_path, content, quoting=True, **named)
    assert [sample.row for sample in found.samples] == rows
    assert not found.failures


@seeded(400)
@given(st.lists(st.tuples(*[st.text('ab ,"', min_size=1, max_size=5)] * 2), min_size=1, max_size=5))
def test_an_unquoted_tsv_loses_no_row_and_no_cell(tmp_path, cells):
    lines = (f"{n}\t{caption}\t{other}\t{n}\n" for n, (caption, other) in enumerate(cells))
    found = scan_table(tmp_path, "id\tcaption\tother\tlast\n" + "".join(lines))
    # A cell wholly in quotes is what a writer that quotes gives too.
    assume(not any(len(c) > 1 and c[0] == c[-1] == '"' for pair in cells for c in pair))
    assert [(s.key, s.row["caption"], s.row["last"]) for s in found.samples] == [
        (str(n), caption, n) for n, (caption, _) in enumerate(cells)
    ]
    assert not found.failures


@st.composite
def items(draw):
    """Arrays by digest. A name keeps its dtype and rank; shapes vary, and extras may be absent."""
    dtypes = st.sampled_from(["float32", "float16", "int64", "uint8", "bool"])

    def array():
        rank = draw(st.integers(0, 3))
        shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
        return arrays.arrays(draw(dtypes), shapes)

    item = st.fixed_dictionaries({"main": array()}, optional={"extra": array()})
    return dict(zip("abcde", draw(st.lists(item, min_size=5, max_size=5)), strict=True))


@seeded(40)
@given(items(), st.lists(st.text("abcde", max_size=6), min_size=1, max_size=3))
def test_a_column_gives_back_every_array_and_computes_only_what_it_lacks(values, generations):
    def exact(item):
        return {name: (a.dtype, a.shape, np.asarray(a).tobytes()) for name, a in item.items()}

    with tempfile.TemporaryDirectory() as folder, closing(Store(Location(folder), "p")) as store:
        store.open()
        column, held = Column(store.root / "embeddings/e/f", "v1"), set()
        for digests in generations:
            wants = [ItemRequest(f"k{n // 2}", n % 2, digest) for n, digest in enumerate(digests)]
            with ColumnUpdate(store, column, "00000", wants) as update:
                assert set(update.missing) == set(digests) - held
                for digest in update.missing:
                    update.add(digest, values[digest])
                update.commit(digests)
            held = set(digests)
            with closing(ColumnReader(column, column.receipt("00000"))) as reader:
                read = [exact(reader.read(reader.items[w.key][w.number])) for w in wants]
            assert read == [exact(values[digest]) for digest in digests]
