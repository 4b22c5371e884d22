"""The manual's links, words and generated pages, and the JSON Schema that `init` names."""

import ast
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import Options
from embedding_assets.pipeline.loading import parse_spec
from tests.kit.data import jpeg
from tools.reference import ROOT, generated_files
from tools.schema import description_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCHEMA = json.loads((ROOT / "embedding_assets/pipeline/schema.json").read_text())
LEAST = {"name": "a", "store": "b", "source": {"kind": "folder", "path": "c"}}


def without_code(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", without_code(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_and_the_schema_are_those_of_the_code():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "Run `make reference`."


class Undescribed(Options):
    size: int = 1


def test_an_option_with_no_description_is_refused():
    with pytest.raises(LookupError, match=r"Undescribed\.size has no description"):
        description_of(Undescribed, "size")


def test_every_link_leads_somewhere_and_every_page_has_one():
    broken, reached = [], set()
    for page in PAGES:
        for link in re.findall(r"\]\(([^)]+)\)", without_code(page)):
            path, _, anchor = link.partition("#")
            reached.add(target := (page.parent / path).resolve() if path else page)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert set(PAGES) - reached == {ROOT / "README.md"}


def test_the_stores_own_words_stay_on_its_page_and_a_column_says_which_kind_it_is():
    found = []
    for page in PAGES:
        prose = " ".join(re.sub(r"`[^`]*`|\]\([^)]*\)", "", without_code(page)).split())
        pattern = r"(?<!source )(?<!stored )(?<!table )(?<!parquet )\bcolumns?\b"
        pattern += r"|\b(receipt|ledger|pack)s?\b" * (page.name != "store.md")
        for hit in re.finditer(pattern, prose, re.IGNORECASE):
            found.append(f"{page.name}: {prose[max(0, hit.start() - 30) : hit.end()]}")
    assert not found


def test_every_module_and_public_class_has_a_docstring():
    lacking = []
    for path in (ROOT / "embedding_assets").rglob("*.py"):
        module = ast.parse(path.read_text())
        classes = [n for n in module.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        for node in (module, *classes):
            if not ast.get_docstring(node):
                lacking.append(f"{path.name} {getattr(node, 'name', '')}")
    assert not lacking


def test_the_schema_accepts_every_recipe_and_every_example_of_the_manual():
    texts = [path.read_text() for path in ROOT.glob("embedding_assets/pipeline/recipes/*.yaml")]
    texts += [t for p in PAGES for t in re.findall(r"(?s)```yaml\n(.*?)```", p.read_text())]
    files = [file for file in map(yaml.safe_load, texts) if file.keys() & SCHEMA["properties"]]
    assert len(files) > 50
    for file in files:
        jsonschema.Draft7Validator(SCHEMA).validate(LEAST | file)


@pytest.mark.parametrize(
    "mistake",
    [
        {"shard_size": 0},
        {"source": {"kind": "folder", "path": "c", "caption_line": "all"}},
        {"image_embeddings": {"a": {"model": "m", "transform": {"exif": "no"}}}},
        {"filters": [{"kind": "diverse", "count": 3}]},
        {"exports": {"a": {"kind": "parqet", "path": "p"}}},
    ],
)
def test_the_schema_refuses_what_a_run_refuses(mistake):
    with pytest.raises(PipelineError):
        parse_spec(yaml.safe_dump(LEAST | mistake), "pipeline.yaml")
    assert not jsonschema.Draft7Validator(SCHEMA).is_valid(LEAST | mistake)


def test_init_names_the_schema(project):
    project.write("photos/a.jpg", jpeg(0))
    assert project.cli("init", "photos").status == 0
    named = re.match(r"# yaml-language-server: \$schema=(.*)", text := project.file.read_text())
    jsonschema.validate(yaml.safe_load(text), json.loads(Path(project.root, named[1]).read_text()))
