"""`where`, against the same conditions in plain Python."""

import json

import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.pipeline.loading import parse_spec
from tests.kit.data import csv_text, read_tars
from tests.kit.project import computed
from tests.kit.watching import run_without_a_model

ROWS = [
    {"id": "a", "year": 1999, "lang": "en", "safe": True, "day": "2020-01-05", "label": "cat"},
    {"id": "b", "year": 2005, "lang": "no", "safe": False, "day": "2021-11-30", "label": 7},
    {"id": "c", "year": 2010, "lang": "de", "safe": True, "day": "2021-02-01", "label": "dog"},
    {"id": "d", "year": 2010.5, "lang": "en", "safe": False, "day": "2023-06-09", "label": 8},
    {"id": "e", "year": None, "lang": None, "safe": None, "day": None, "label": None},
]


def table(project, rows, name="rows.csv"):
    is_csv = name.endswith("csv")
    project.write(name, csv_text(rows) if is_csv else "\n".join(map(json.dumps, rows)))
    source = {"kind": "table", "path": name, "key": "id", "texts": {"text": "id"}}
    return project.configure(source=source, shard_size=2)


def kept_by(project, **options):
    project.configure(filters=[{"kind": "where", **options}]).run()
    return "".join(key for key, (status, _) in project.outcomes().items() if status == "kept")


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_each_comparison_keeps_the_same_rows_of_a_typed_and_an_untyped_table(project, name):
    table(project, ROWS, name)
    for column, options, holds in (
        ("year", {"above": 2005}, lambda v: v > 2005),
        ("year", {"min": 2005, "below": 2010.5}, lambda v: 2005 <= v < 2010.5),
        ("year", {"max": "2e3"}, lambda v: v <= 2000),
        ("year", {"between": [2005, 2010]}, lambda v: 2005 <= v <= 2010),
        ("year", {"not_equals": 2010.0}, lambda v: v != 2010),
        ("lang", {"in": ["en", "no"]}, lambda v: v in ("en", "no")),
        ("lang", {"not_in": ["en"]}, lambda v: v != "en"),
        ("safe", {"equals": False}, lambda v: not v),
        ("day", {"between": ["2021-01-01", "2021-12-31"]}, lambda v: v.startswith("2021")),
        ("label", {"in": ["cat", "7"]}, lambda v: v in ("cat", 7)),
        ("label", {"not_equals": "cat"}, lambda v: v != "cat"),
    ):
        expected = "".join(row["id"] for row in ROWS[:-1] if holds(row[column]))
        assert kept_by(project, column=column, **options) == expected, options
    assert project.outcomes()["a"] == ("filtered", "where: label is 'cat'")
    assert project.outcomes()["e"] == ("filtered", "where: label is blank")
    assert kept_by(project, column="year", equals=1999, blank="keep") == "ae"


def test_it_reaches_nested_values_and_tells_long_ids_apart(project):
    rows = [{"id": key, "meta": {"user": 2**60 + n}} for n, key in enumerate("ab")]
    table(project, [*rows, {"id": "c"}], "rows.jsonl")
    assert kept_by(project, column="meta.user", equals=str(2**60 + 1)) == "b"


def test_one_odd_cell_fails_its_row_and_a_column_that_cannot_fit_stops_the_run(project):
    table(project, [{**ROWS[0], "year": "n/a"}, *ROWS[1:]])
    project.configure(exports={"tars": {"kind": "webdataset", "path": "out"}})
    assert kept_by(project, column="year", min=2000) == "bcd"
    assert project.outcomes()["a"] == (
        "failed",
        "bad_value: year is the text 'n/a', which where cannot compare",
    )
    for options, message in (
        ({"column": "yaer", "min": 1}, "unknown source column 'yaer'. Did you mean 'year'?"),
        ({"column": "lang", "above": 3}, "lang has to be above 3.* 'a' has the text 'en'"),
        ({"column": "lang", "equals": False}, "YAML reads yes, no"),
        ({"column": "safe", "in": [0, 1]}, "no row holds a value of that type"),
    ):
        with pytest.raises(PipelineError, match=message):
            kept_by(project, **options)
        assert project.cli("plan", "pipeline.yaml").status != 0
        assert set(read_tars(project / "out")) == set("bcd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "set one or more of equals"),
        ("in: [en, no]", "unless they are in quotes"),
        ("between: [9, 1]", "the least first"),
        ("between: 3", "the least and the greatest"),
        ("equals: null", "with `blank`"),
        ("equals: [1]", "expected a number"),
        ("among: [1]", "Valid choices: .* in, not_in"),
    ],
)
def test_options_that_mean_nothing_are_refused(options, message):
    start = "name: a\nstore: b\nsource: {kind: folder, path: c}\n"
    with pytest.raises(PipelineError, match=message):
        parse_spec(f"{start}filters: [{{kind: where, column: x, {options}}}]", "p.yaml")


def test_a_dropped_row_costs_no_model_and_an_edited_cell_computes_only_its_row(photos):
    for number, row in enumerate(photos.rows):
        row["license"] = "cc0" if number % 2 else "closed"
    photos.save()
    (photos / "img/0000.jpg").unlink()
    entry = {"kind": "where", "column": "license", "in": ["cc0"]}
    photos.configure(filters=[*photos.spec["filters"], entry])
    assert set(computed(photos.plan()).values()) == {4}
    assert set(computed(result := photos.run()).values()) == {4}
    assert (result["filtered"], result["failed"]) == (4, 0)

    photos.rows[2]["license"], photos.rows[3]["license"] = "cc0", "closed"
    photos.save()
    assert set(computed(photos.plan()).values()) == {1}
    assert set(computed(photos.run()).values()) == {1}
    assert set(read_tars(photos / "shards")) == {"0001", "0002", "0005", "0007"}
    why = photos.cli("diff", "pipeline.yaml", "--json").json()["why"]
    assert why["0003"] == "now filtered (where: license is 'closed'); new values in its row"
    said = photos.cli("why", "pipeline.yaml", "0003").out
    assert "keeps license in 'cc0'; dropped it" in said

    entry["in"] = ["none"]
    assert run_without_a_model(photos.configure(limits={"max_lost_share": 1}))["kept"] == 0
    photos.rows[3]["license"], entry["in"] = "cc0", ["cc0"]
    photos.save()
    assert run_without_a_model(photos.configure())["kept"] == 5
