"""The examples of docs/plugins.md, run as they are written there."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import embedding_assets
from embedding_assets.core.errors import PipelineError
from tests.kit.data import encoded
from tests.kit.project import computed

PAGE = Path(__file__).parents[2] / "docs/plugins.md"
COLOURS = {"red": (255, 0, 0), "night": (0, 0, 9), "grey": (102, 102, 102)}


@pytest.fixture
def mine(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        project.write(name, text)
    for name, colour in COLOURS.items():
        project.write(f"{name}.png", encoded(Image.new("RGB", (8, 6), colour), "PNG"))
    photos = [
        {"id": name, "title": f"a {name} {name} wall", "file": f"{name}.png", "year": 2020}
        for name in COLOURS
    ]
    project.write("album.json", json.dumps({"photos": photos}))
    project.write("vocabulary.txt", "red wall")
    return project


def edit(project, name, old, new):
    text = (project / name).read_text()
    assert old in text
    project.write(name, text.replace(old, new))


def lines(project):
    return [json.loads(line) for line in (project / "lines/00000.jsonl").read_text().splitlines()]


def counts(project):
    return tuple(computed(project.run()).values())


def test_the_documented_examples_run_through_dagster(mine):
    assert computed(mine.plan()) == {"words/caption": 3, "colours/image": 3}
    assert mine.cli("run", "pipeline.yaml", "--json").json()["reasons"] == {"brightness": 1}
    assert lines(mine) == [
        {"key": "grey", "caption": "a grey grey wall", "year": 2020, "words": [0, 1]},
        {"key": "red", "caption": "a red red wall", "year": 2020, "words": [2, 1]},
    ]
    data = mine.data()
    np.testing.assert_array_equal(data.get("red", "colours/image"), [1, 0, 0] * 4)
    assert data.table()["brightness"].tolist() == pytest.approx([1 / 3, 3 / 255, 0.4])
    assert data.search("red")["key"][0] == data.search(image=mine / "red.png")["key"][0] == "red"
    encoder = embedding_assets.load_encoder(mine.file, "words")
    assert encoder.encode("wall wall")["embedding"].tolist() == [[0, 2]]
    for command in ("gc", "verify", "report"):
        assert mine.cli(command, "pipeline.yaml").status == 0
    assert counts(mine) == (0, 0)


def test_an_encoder_follows_its_code_options_and_files_but_not_comments_or_places(mine):
    assert counts(mine) == (3, 3)
    edit(mine, "my_image.py", "    side: int = 4", "    # A remark.\n\n    side:  int = 4")
    (mine / "vocabulary.txt").rename(mine / "moved.txt")
    edit(mine, "pipeline.yaml", "vocabulary.txt", "moved.txt")
    assert counts(mine) == (0, 0)

    edit(mine, "my_image.py", "/ 255", "/ 510")
    assert counts(mine) == (0, 3)
    assert mine.data().get("red", "colours/image")[0] == 0.5
    edit(mine, "pipeline.yaml", "side: 2", "side: 1")
    assert counts(mine) == (0, 3)
    mine.write("moved.txt", "wall red")
    assert counts(mine) == (3, 0)
    assert lines(mine)[1]["words"] == [1, 2]


def test_an_encoder_follows_the_modules_that_it_imports_and_a_model_folder(mine):
    mine.write("my_package/__init__.py", "")
    mine.write("my_package/scale.py", "SCALE = 2")
    mine.write("weights/inner/value", "5")
    mine.write(
        "my_package/text.py",
        "from pathlib import Path\n"
        "from embedding_assets.plugins import TextEncoder\n"
        "class Constant(TextEncoder):\n"
        "    model: list[Path] = ['weights']\n"
        "    def encode(self, model, texts):\n"
        "        from .scale import SCALE\n"
        "        return [[SCALE * int((self.model[0] / 'inner/value').read_text())]] * len(texts)",
    )
    old = "my_text:WordCounts, vocabulary: vocabulary.txt"
    edit(mine, "pipeline.yaml", old, "my_package.text:Constant")
    for name, text, value in (
        ("unrelated.py", "", 10),
        ("my_package/scale.py", "SCALE = 3", 15),
        ("weights/inner/value", "7", 21),
    ):
        mine.write(name, text)
        mine.run()
        assert lines(mine)[0]["words"] == [value]


def test_an_installed_package_is_found_and_followed(mine, tmp_path, monkeypatch):
    package = tmp_path / "site/installed_kinds"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from installed_kinds.grid import ColourGrid")
    (mine / "my_image.py").rename(package / "grid.py")
    monkeypatch.syspath_prepend(package.parent)
    edit(mine, "pipeline.yaml", "my_image:", "installed_kinds:")
    assert counts(mine) == (3, 3)
    edit(mine, package / "grid.py", "/ 255", "/ 510")
    assert counts(mine) == (0, 3)
    assert mine.data().get("red", "colours/image")[0] == 0.5


def test_a_filter_an_export_and_a_source_follow_their_code_and_compute_only_changed_rows(mine):
    mine.run()
    edit(mine, "my_filter.py", ".mean()", "[1]")
    assert counts(mine) == (0, 0)
    assert [line["key"] for line in lines(mine)] == ["grey"]
    edit(mine, "my_export.py", "sample.key", "sample.read_image('image')[1:4].decode()")
    assert counts(mine) == (0, 0)
    assert lines(mine)[0]["key"] == "PNG"
    edit(mine, "my_source.py", 'photo["year"]', 'photo["year"] + 1')
    assert counts(mine) == (0, 0)
    assert lines(mine)[0]["year"] == 2021
    edit(mine, "album.json", "a grey grey", "a red")
    (mine / "night.png").unlink()
    assert counts(mine) == (1, 0)
    assert mine.outcomes()["night"] == ("failed", "image_missing: night.png")

    edit(mine, "my_filter.py", "[1]", "[1] * float('nan')")
    edit(mine, "pipeline.yaml", "store: store", "store: store\nlimits: {max_lost_share: 1}")
    mine.run()
    assert mine.outcomes()["red"] == ("failed", "not_finite: brightness gave the score nan")
    assert not (mine / "lines/00000.jsonl").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("pipeline.yaml", "my_image:", "my_imag:", r"colours\.kind: there is no module 'my_imag'"),
        ("pipeline.yaml", ":ColourGrid", ":ColorGrid", "Did you mean 'ColourGrid'"),
        ("pipeline.yaml", "my_image:", "my_image.", r"your own is `my_package\.module:Class`"),
        ("pipeline.yaml", "my_image:", "./my_image.py:", "is not of the form"),
        ("pipeline.yaml", "my_image:ColourGrid", "my_text:WordCounts", r"plugins\.ImageEncoder"),
        ("pipeline.yaml", "side: 2", "sides: 2", r"colours\.sides: .*Did you mean 'side'"),
        ("pipeline.yaml", "side: 2", "side: big", r"line 7, image_embeddings\.colours\.side"),
        ("pipeline.yaml", "vocabulary.txt", "gone.txt", r"gone\.txt, which does not exist"),
        ("my_image.py", "import numpy", "import absent_library", "'absent_library', which is not"),
        ("my_image.py", "side: int = 4", "side: int =", "importing my_image raised SyntaxError"),
        ("my_image.py", "def encode", "def encoded", "has no method `encode`"),
        ("my_image.py", "side: int = 4", "dtype: str", "declares `dtype`"),
        pytest.param(
            *("my_image.py", "side: int = 4", "side: int = 4\n    load: bool = True"),
            "named as its method `load`",
            marks=pytest.mark.filterwarnings("ignore:Field name .* shadows an attribute"),
        ),
        (
            "my_image.py",
            "side: int = 4",
            "side: int = 4\n    from pydantic import Field\n"
            "    kept: str = Field('', alias='dtype')\n    del Field",
            "declares `dtype`",
        ),
        ("my_image.py", "len(images), -1", "-1", r"gave the shape \(36,\) for 3 input"),
        ("my_source.py", '"caption"', '"title"', "row 1 of my_source:Album: unknown text field"),
        ("my_source.py", 'photo["id"]', "7", "whose key is a string"),
        ("my_filter.py", ".mean()", "", "Return one number"),
    ],
)
def test_a_mistake_is_named(mine, file, old, new, message):
    edit(mine, file, old, new)
    with pytest.raises(PipelineError, match=message):
        mine.run()


@pytest.mark.filterwarnings("ignore:Field name .* shadows an attribute")
@pytest.mark.parametrize(
    "name", ["keys", "items", "values", "self", "copy", "dict", "json", "code", "model_copy"]
)
def test_an_option_may_have_any_name_that_is_free_also_inside_another(project, monkeypatch, name):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write(
        "named.py",
        "from pathlib import Path\n"
        "from pydantic import BaseModel\n"
        "from embedding_assets.plugins import Filter\n"
        f"class Inner(BaseModel):\n    {name}: Path\n"
        f"class Named(Filter):\n    {name}: list[Inner]\n"
        f"    def score(self, sample): return float(self.{name}[0].{name}.read_text())",
    )
    project.write("texts.csv", "text\nhello")
    project.configure(
        source={"kind": "table", "path": "texts.csv", "texts": {"text": "text"}},
        filters=[{"kind": "named:Named", name: [{name: "value.txt"}]}],
    )
    for value in (3, 4):
        project.write("value.txt", str(value))
        project.run()
        assert project.data().table()["named"].tolist() == [value]


def test_a_module_named_like_a_loaded_library_is_refused_and_the_library_stays(mine):
    (mine / "my_image.py").rename(mine / "yaml.py")
    edit(mine, "pipeline.yaml", "my_image:", "yaml:")
    library = sys.modules["yaml"]
    for _ in range(2):
        with pytest.raises(PipelineError, match="has that name too, so rename yours"):
            mine.run()
        edit(mine, "yaml.py", "/ 255", "/ 255 / 2")
    assert sys.modules["yaml"] is library
