"""A table gives the same samples however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError
from tests.inputs.scanning import scan, scan_table
from tests.kit.data import csv_text, jpeg, tar_bytes

ROWS = [
    {"id": "007", "caption": "A café, at night; €5", "score": 0.5, "width": 1200},
    {"id": "7", "caption": 'He said "hi"', "score": -1.25, "width": 640},
    {"id": "b", "caption": "two\nlines", "score": None, "width": 48},
    {"id": "c", "caption": "Zoë's dog", "score": 2.75, "width": 0},
]
CLEAN = csv_text(ROWS)
HEADER, _, BODY = CLEAN.partition("\n")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


SAVED = {
    "clean": CLEAN,
    "tabs": csv_text(ROWS, delimiter="\t"),
    "semicolons": csv_text(ROWS, delimiter=";"),
    "bars": csv_text(ROWS, delimiter="|"),
    "all quoted": csv_text(ROWS, quoting=csv.QUOTE_ALL),
    "crlf": csv_text(ROWS, lineterminator="\r\n"),
    "no last newline": CLEAN.rstrip("\n"),
    "blank rows": f"\n{HEADER}\n\n,,,\n{BODY} \n,,,\n\n",
    "title": f"Photos of 2024, first batch\n\n{CLEAN}",
    "padded title": f"Photos,,,\nExported on Monday,,,\n,,,\n{CLEAN}",
    "excel's sep line": "sep=;\n" + csv_text(ROWS, delimiter=";"),
    "header's case and spaces": f" ID ,Caption  ,score, width\n{BODY}",
    "empty last column": csv_text([row | {"": ""} for row in ROWS]),
    "joined end to end": csv_text(ROWS[:2]) + "\ufeff" + csv_text(ROWS[2:]),
    "space after commas": (
        'id, caption, score, width\n007, "A café, at night; €5", 0.5, 1200\n'
        '7, "He said ""hi""", -1.25, 640\nb, "two\nlines", , 48\nc, Zoë\'s dog, 2.75, 0\n'
    ),
    "space after commas, but for a quoted cell": (
        'id, caption, score, width\n007,"A café, at night; €5", 0.5, 1200\n'
        '7, "He said ""hi""", -1.25, 640\nb, "two\nlines", , 48\nc, Zoë\'s dog, 2.75, 0\n'
    ),
    "bom": CLEAN.encode("utf-8-sig"),
    "excel's unicode text": csv_text(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "json lines": LINES,
    "json lines from windows": (LINES.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig"),
    "json lines, gzip": gzip.compress(LINES.encode()),
    "json": json.dumps(ROWS),
    "json, indented": json.dumps(ROWS, indent=2),
    "json under a key": json.dumps({"version": 1, "data": ROWS}),
    "json from pandas": pd.DataFrame(ROWS).to_json(),
    "json by column": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "parquet": parquet(ROWS),
    "parquet, gzip": gzip.compress(parquet(ROWS)),
}


def assert_clean(found):
    assert found.captions == [(row["id"], [row["caption"]]) for row in ROWS]
    assert [sample.row for sample in found.samples] == ROWS
    assert not found.failures


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
def test_every_way_of_saving_gives_the_clean_samples(tmp_path, form, name):
    found = scan_table(tmp_path, SAVED[form], name)
    assert_clean(found)
    assert found.warnings == []


def test_a_guessed_encoding_gives_the_same_text_and_is_named(tmp_path):
    found = scan_table(tmp_path, CLEAN.encode("windows-1252"))
    assert_clean(found)
    [warning] = found.warnings
    assert "windows-1252" in warning
    assert "source.encoding" in warning


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_that_is_not_detected_asks_for_the_option(tmp_path, encoding):
    with pytest.raises(PipelineError, match=r"no byte-order mark.*source\.encoding"):
        scan_table(tmp_path, CLEAN.encode(encoding))
    assert_clean(scan_table(tmp_path, CLEAN.encode(encoding), encoding=encoding))


@pytest.mark.parametrize("caption", ["é", "😀 à", "½ ©®™", "\ufffd\ufffd", "ñ" * 600_001], ids=len)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, caption):
    found = scan_table(tmp_path, f"id,caption\n1,{caption}\n", limits={"max_text_bytes": 1 << 21})
    assert (found.captions, found.warnings) == ([("1", [caption])], [])


def test_a_named_encoding_overrides_the_guess(tmp_path):
    found = scan_table(tmp_path, "id,caption\n1,кошка\n".encode("cp1251"), encoding="cp1251")
    assert (found.captions, found.warnings) == ([("1", ["кошка"])], [])


def test_one_accent_after_megabytes_of_ascii_still_decides_the_encoding(tmp_path):
    rows = [{"id": n, "caption": "x" * 1000} for n in range(2500)] + [{"id": "z", "caption": "é"}]
    assert scan_table(tmp_path, csv_text(rows).encode("cp1252")).captions[-1] == ("z", ["é"])


def test_a_bad_byte_in_utf8_fails_only_its_row(tmp_path):
    found = scan_table(tmp_path, "id,caption\n1,été\n".encode() + b"2,bad \xff\n3,fine\n")
    assert found.captions[::2] == [("1", ["été"]), ("3", ["fine"])]
    assert list(found.failures) == ["2"]
    assert found.failures["2"].startswith("bad_text")


@pytest.mark.parametrize("delimiter", ",\t")
def test_quoted_newlines_survive_every_block_edge_of_a_large_file(tmp_path, delimiter):
    rows = [{"id": str(n), "caption": f'é "{n}",\r\n\n' * (n % 97) + "."} for n in range(6000)]
    text = csv_text(rows, delimiter=delimiter)
    assert len(text) > 4_000_000
    assert scan_table(tmp_path, text).captions == [(r["id"], [r["caption"]]) for r in rows]


@pytest.mark.parametrize(
    "captions",
    [
        ['a 5" nail', "plain", "more"],
        ['"opens and never closes', "plain", "more"],
        ['"Hello" she said', '"wholly quoted"', "more"],
        ['"opens here', "plain", 'and closes here"'],
        ['"', "plain", '"'],
    ],
)
def test_a_lone_quote_in_an_unquoted_tsv_swallows_no_row(tmp_path, captions):
    text = "id\tcaption\n" + "".join(f"{n}\t{caption}\n" for n, caption in enumerate(captions))
    found = scan_table(tmp_path, text)
    assert found.captions == [(str(n), [caption]) for n, caption in enumerate(captions)]
    assert not found.failures


def test_stray_quotes_in_two_cells_of_one_tsv_line_do_not_join_them(tmp_path):
    found = scan_table(tmp_path, 'id\tcaption\tsize\n1\t"a nail\t5"\n')
    assert found.samples[0].row == {"id": "1", "caption": '"a nail', "size": '5"'}


def test_a_quoted_line_break_in_the_middle_column_of_a_tsv_is_one_row(tmp_path):
    found = scan_table(tmp_path, 'id\tcaption\tsize\n1\t"two\nlines"\t5\n')
    assert (found.captions, found.warnings) == ([("1", ["two\nlines"])], [])


@pytest.mark.parametrize("delimiter", ",\t")
def test_quotes_that_can_be_read_two_ways_are_named_and_the_option_decides(tmp_path, delimiter):
    text = 'id,caption\n1,"a\n2,b"\n'.replace(",", delimiter)
    [warning] = scan_table(tmp_path, text).warnings
    assert "line 2" in warning
    assert "source.quoting" in warning
    quoted, literal = (scan_table(tmp_path, text, quoting=choice) for choice in (True, False))
    assert quoted.captions == [("1", [f"a\n2{delimiter}b"])]
    assert literal.captions == [("1", ['"a']), ("2", ['b"'])]
    assert quoted.warnings == literal.warnings == []


def test_an_unclosed_quote_in_a_csv_fails_its_own_row(tmp_path):
    found = scan_table(tmp_path, 'id,caption\n1,"open\n2,plain\n3,"a, b"\n')
    assert found.captions[1:] == [("2", ["plain"]), ("3", ["a, b"])]
    assert "line 2 has quotes that do not pair up" in found.failures["1"]


def test_a_long_quoted_cell_is_read_and_the_csv_modules_limit_is_left_alone(tmp_path):
    limit, caption = csv.field_size_limit(131_072), "a, " * 100_000
    found = scan_table(tmp_path, csv_text([{"id": "1", "caption": caption}]))
    assert csv.field_size_limit(limit) == 131_072
    assert found.captions == [("1", [caption])]


def test_one_column_of_prose_is_not_split_at_its_commas(tmp_path):
    found = scan_table(tmp_path, "caption\na dog, running\na cat, asleep\n", key=None)
    assert [texts for _, texts in found.captions] == [["a dog, running"], ["a cat, asleep"]]


def test_other_columns_keep_numbers_text_and_blanks_apart(tmp_path):
    cells = {"3": 3, "-0.5": -0.5, "1e-3": 0.001, "007": "007", "12e45": "12e45", "NA": "NA"}
    cells |= {"": None, " ": None, "nan": "nan", "1234567890123456789": 1234567890123456789}
    rows = [{"id": n, "caption": "x", "other": cell} for n, cell in enumerate(cells)]
    values = [sample.row["other"] for sample in scan_table(tmp_path, csv_text(rows)).samples]
    assert [(v, type(v)) for v in values] == [(v, type(v)) for v in cells.values()]


@pytest.mark.parametrize(
    ("cell", "guessed", "with_comma"), [("0,5", "0,5", 0.5), ("1.200", 1.2, "1.200")]
)
def test_a_number_that_depends_on_the_locale_is_named(tmp_path, cell, guessed, with_comma):
    text = f"id;caption;size\n1;a;{cell}\n"
    found = scan_table(tmp_path, text)
    [warning] = found.warnings
    assert all(part in warning for part in ("line 2", cell, "source.decimal"))
    assert found.samples[0].row["size"] == guessed
    found = scan_table(tmp_path, text, decimal=",")
    assert (found.samples[0].row["size"], found.warnings) == (with_comma, [])


@pytest.mark.parametrize("cell", ["1\xa0200", "1.200,50", "1,200.50"])
def test_a_number_with_grouped_thousands_stays_text_and_is_named(tmp_path, cell):
    found = scan_table(tmp_path, f"id\tcaption\tsize\n1\ta\t{cell}\n")
    assert found.samples[0].row["size"] == cell
    assert "line 2" in found.warnings[0]


def test_json_numbers_as_ids_and_captions_keep_their_spelling(tmp_path):
    text = '{"id": 1e3, "caption": 1.10}\n{"id": 1234567890123456789, "caption": 5}\n'
    found = scan_table(tmp_path, text)
    assert found.captions == [("1e3", ["1.10"]), ("1234567890123456789", ["5"])]
    assert [sample.row["id"] for sample in found.samples] == ["1e3", 1234567890123456789]


def test_a_single_json_line_is_a_row_even_if_it_holds_a_list_of_objects(tmp_path):
    found = scan_table(tmp_path, '{"id": "a", "caption": "b", "boxes": [{"x": 1}]}\n')
    assert found.captions == [("a", ["b"])]


def test_bad_rows_fail_with_their_line_numbers(tmp_path):
    found = scan_table(tmp_path, 'id,caption\n1,"two\nlines"\n\n2,a,b\n ,no key\n3,fine\n')
    assert found.failures.keys() == {"2", "t.csv line 6"}
    assert found.failures["2"].startswith("bad_row: t.csv line 5 has 3 cells and the header has 2")
    assert found.failures["t.csv line 6"] == "blank_key: t.csv line 6"
    assert found.captions[-1] == ("3", ["fine"])


def test_a_broken_json_line_fails_alone(tmp_path):
    found = scan_table(tmp_path, '{"id": 1, "caption": "a"}\n{"id": 2,\n[3]\n{"id": 4}\n')
    assert list(found.failures) == ["t.csv line 2", "t.csv line 3"]
    assert found.captions[::3] == [("1", ["a"]), ("4", [])]


def test_a_short_row_is_padded_and_named(tmp_path):
    found = scan_table(tmp_path, "id,caption\n1,a\nTotal\n")
    assert found.captions == [("1", ["a"]), ("Total", [])]
    assert "t.csv line 3 has 1 cell(s)" in found.warnings[0]


@pytest.mark.parametrize("form", ["clean", "semicolons", "title", "json lines", "parquet"])
def test_an_unknown_column_is_refused_with_the_columns_found(tmp_path, form):
    with pytest.raises(PipelineError, match=r"Did you mean 'caption'.*id, caption, score, width"):
        scan_table(tmp_path, SAVED[form], texts={"caption": "captoin"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,caption,caption\n1,a,b\n", "two columns named 'caption'"),
        ("id,caption\n1.23457E+18,a\n", "line 2.*a spreadsheet has rounded"),
        (b"PK\x03\x04 a workbook", "Save it as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
        (parquet(ROWS)[:-40], "cut short"),
        (json.dumps(ROWS, indent=1)[:-20], "not valid JSON"),
        (CLEAN.encode("utf-16")[:-1], "cannot be decoded"),
        (f"// exported today\n{LINES}", "not valid JSON.*line 1"),
        (lzma.compress(CLEAN.encode()), "Unpack it"),
        (tar_bytes({"t.csv": CLEAN}), "is a tar"),
    ],
    ids=[
        "empty",
        "twins",
        "rounded",
        "xlsx",
        "gzip",
        "parquet",
        "json",
        "utf-16",
        "comment",
        "xz",
        "tar",
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(PipelineError, match=message):
        scan_table(tmp_path, content)


@pytest.mark.parametrize("path", ["{url}", "img/{url}"])
def test_web_addresses_get_one_message(tmp_path, path):
    with pytest.raises(
        PipelineError, match=r"line 2.* is a web address\. (To fetch|Name its column)"
    ):
        scan_table(tmp_path, "id,caption,url\n1,a,https://example.org/1.jpg\n", images={"i": path})


def test_an_image_cell_with_backslashes_finds_its_file(tmp_path):
    (tmp_path / "img").mkdir()
    (tmp_path / "img/1.jpg").write_bytes(jpeg(1))
    found = scan_table(tmp_path, "file,caption\nimg\\1.jpg,a\n", key=None, images={"i": "{file}"})
    [sample] = found.samples
    assert (sample.key, sample.images["i"].size) == ("img/1.jpg", len(jpeg(1)))


def test_a_folder_of_tables_is_read_in_natural_order(tmp_path):
    (tmp_path / "parts").mkdir()
    for number in (10, 2):
        (tmp_path / f"parts/{number}.csv").write_text(f"id,caption\n{number},a\n")
    (tmp_path / "parts/~$2.csv").write_text("a spreadsheet's lock file")
    found = scan("table", tmp_path / "parts", key="id", texts={"caption": "caption"})
    assert found.captions == [("2", ["a"]), ("10", ["a"])]


def test_a_comma_and_space_inside_a_quoted_name_strips_no_caption(tmp_path):
    found = scan_table(tmp_path, '"size, px",id,caption\n5,1, indented\n')
    assert (found.captions, found.warnings) == ([("1", [" indented"])], [])


def test_spaces_after_commas_in_the_rows_alone_are_named_and_the_option_drops_them(tmp_path):
    text = 'id,caption\n1,"a, b"\n2, a dog\n'
    [warning] = scan_table(tmp_path, text).warnings
    assert "line 3" in warning
    assert 'source.delimiter: ", "' in warning
    for delimiter, caption in ((", ", "a dog"), (",", " a dog")):
        found = scan_table(tmp_path, text, delimiter=delimiter)
        assert (found.captions, found.warnings) == ([("1", ["a, b"]), ("2", [caption])], [])


@pytest.mark.parametrize(
    ("cells", "added", "before", "after"),
    [
        (['"hello"'], '5" nail', "hello", '"hello"'),
        (['"hello"', '5" nail'], '"say ""hi"""', '"hello"', "hello"),
        (['"say ""hi"""'], '5" nail', 'say "hi"', 'say "hi"'),
    ],
)
def test_a_tsv_row_never_changes_another_without_a_warning(tmp_path, cells, added, before, after):
    text = "id\tcaption\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    assert scan_table(tmp_path, text).captions[0] == ("0", [before])
    found = scan_table(tmp_path, f"{text}9\t{added}\n")
    assert found.captions[0] == ("0", [after])
    [warning] = found.warnings
    assert all(part in warning for part in ("line 2", "line 3", "source.quoting"))


PRICES = ["id,caption,price,width", "1,a cat,1.5,640", "2,a dog,2.25,480", "3,a hen,3,200"]


@pytest.mark.parametrize(
    ("at", "line"),
    [
        (4, "Total,,6.75,"),
        (4, "Yhteensä,,6.75,1320"),
        (4, "Source: our shop,,,"),
        (3, "Subtotal:,,3.75,"),
        (1, "-,text,EUR,px"),
        (1, "Nummer,Bildtext,€,m2"),
    ],
)
def test_a_line_of_totals_or_units_is_named(tmp_path, at, line):
    found = scan_table(tmp_path, "\n".join([*PRICES[:at], line, *PRICES[at:]]))
    [warning] = found.warnings
    assert warning.startswith(f"t.csv line {at + 1} looks like a line of")
    assert len(found.samples) == 4


@pytest.mark.parametrize(("at", "line"), [(1, "0,a fox,NA,"), (4, "4,,6.75,"), (4, "4,Total,,")])
def test_a_row_with_gaps_is_not_taken_for_totals_or_units(tmp_path, at, line):
    assert scan_table(tmp_path, "\n".join([*PRICES[:at], line, *PRICES[at:]])).warnings == []


@pytest.mark.parametrize("delimiter", [",", "\t", ";", ", "])
def test_a_table_with_no_header_keeps_its_first_row(tmp_path, delimiter):
    text = "1.jpg,,\n2.jpg,a dog,5\n3.jpg,a hen,6\n".replace(",", delimiter)
    options = {"header": False, "key": "column_1", "texts": {"caption": "column_2"}}
    found = scan_table(tmp_path, text, **options)
    assert found.captions == [("1.jpg", []), ("2.jpg", ["a dog"]), ("3.jpg", ["a hen"])]
    assert (found.samples[1].row["column_3"], found.warnings) == (5, [])


def test_a_row_that_is_read_as_a_header_or_a_title_is_named(tmp_path):
    text, names = "1.jpg,a cat\n2.jpg,a dog\n", {"key": "1.jpg", "texts": {"caption": "a cat"}}
    with pytest.raises(PipelineError, match=r"source\.header: false"):
        scan_table(tmp_path, text)
    [warning] = scan_table(tmp_path, text, **names).warnings
    assert "line 1 is read as the header" in warning
    assert scan_table(tmp_path, text, header=True, **names).warnings == []
    [warning] = scan_table(tmp_path, "1,a cat\nid,caption\n2,a dog\n").warnings
    assert "line 1 is left out" in warning


def from_pandas(form, **columns):
    frame = pd.DataFrame(columns)
    if form == "parquet":
        return frame.to_parquet()
    return frame.to_csv(index=False) if form == "csv" else frame.to_json(orient="records")


@pytest.mark.parametrize("form", ["parquet", "csv", "json"])
@pytest.mark.parametrize("stems", [("1", "3"), ("1.0", "3.0")])
def test_ids_that_pandas_made_floats_find_their_images(tmp_path, form, stems):
    for number, stem in enumerate(stems):
        (tmp_path / f"{stem}.jpg").write_bytes(jpeg(number))
    content = from_pandas(form, id=[1, None, 3], caption=["a", "b", "c"])
    found = scan_table(tmp_path, content, images={"i": "{id}.jpg"})
    assert [(s.key, s.images["i"].path, s.images["i"].size) for s in found.samples[::2]] == [
        (stem, f"{stem}.jpg", len(jpeg(number))) for number, stem in enumerate(stems)
    ]
    assert found.samples[1].reason.startswith("blank_key")
    assert found.warnings == []


def test_float_ids_with_no_images_are_whole_in_parquet_and_named_in_a_csv(tmp_path):
    columns = {"id": [1.0, 2.5], "caption": ["a", "b"], "label": [4, None]}
    values = {"name": {"column": "label", "map": {"4": "four"}}}
    found = scan_table(tmp_path, from_pandas("parquet", **columns), values=values)
    assert [(s.key, s.row["name"]) for s in found.samples] == [("1", "four"), ("2.5", None)]
    found = scan_table(tmp_path, from_pandas("csv", **columns), values=values)
    assert [(s.key, s.row["name"]) for s in found.samples] == [("1.0", "four"), ("2.5", None)]
    assert "line 2 has '1.0'" in found.warnings[0]


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize("number", [2**53 + 1, 1234567890123456789])
def test_an_id_that_a_float_cannot_hold_is_refused(tmp_path, form, number):
    with pytest.raises(PipelineError, match="has rounded"):
        scan_table(tmp_path, from_pandas(form, id=[float(number)], caption=["a"]))


UNREADABLE = {
    "timestamp": pa.array([2**60, 0], pa.timestamp("ms")),
    "date": pa.array([2**30, 0], pa.date32()),
    "duration": pa.array([2**62, 0], pa.duration("s")),
    "time zone": pa.array([0, None], pa.timestamp("ms", "Mars/Olympus")),
    "nested": pa.array([[2**60], [0]], pa.list_(pa.timestamp("ms"))),
    "utf-8": pa.array([b"\xff", b"ok"]).view(pa.string()),
}


def parquet_with(name, column):
    file, columns = io.BytesIO(), {"id": ["1", "2"], "caption": ["a", "b"], name: column}
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize("kind", UNREADABLE)
def test_no_value_in_an_unused_parquet_column_stops_the_read(tmp_path, kind):
    found = scan_table(tmp_path, parquet_with("other", UNREADABLE[kind]))
    assert (found.captions, found.failures) == ([("1", ["a"]), ("2", ["b"])], {})
    assert found.samples[0].row["other"] is None
    [warning] = found.warnings
    assert "line 1 has a value in 'other'" in warning


def test_an_unreadable_parquet_caption_fails_only_its_row(tmp_path):
    found = scan_table(tmp_path, parquet_with("caption", UNREADABLE["utf-8"]))
    assert found.failures["1"].startswith("bad_row: t.csv line 1 has a value in 'caption'")
    assert found.captions[1] == ("2", ["ok"])


@pytest.mark.parametrize(
    ("kind", "member", "advice"),
    [
        ("table", "t.csv", "Unpack it"),
        ("hdf5", "t.h5", "Unpack it"),
        ("table", "[Content_Types].xml", "Save it as CSV"),
    ],
)
def test_a_zip_is_to_be_unpacked_and_a_workbook_saved_as_csv(project, kind, member, advice):
    with zipfile.ZipFile(project / "data", "w") as archive:
        archive.writestr(member, CLEAN)
    with pytest.raises(PipelineError, match=advice):
        scan(kind, project / "data", texts={"caption": "caption"})
    assert advice in project.cli("init", "data").err
