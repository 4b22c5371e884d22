"""Reading a folder of documents, and drafting its pipeline file."""

import pytest
import yaml

from embedding_assets.execution.plan import make_plan
from embedding_assets.sources.documents import formats
from tests.kit.data import encoded, jpeg, picture
from tests.kit.project import computed
from tests.retrieval.kit import RAISED, Documents, needs_lance, pdf, prose

PAGE = """<html><head><meta charset="iso-8859-7"><title>Title</title><style>p {}</style></head>
<body><nav>Home</nav><h2>Greek</h2><p>A <a href="x">link</a> &amp; <b>λ</b>.</p>
<script>x()</script>"""


def test_each_format_gives_its_text_and_a_bad_file_fails_alone(project):
    files = {
        "a/plain.txt": "café\r\nend".encode("utf-16"),
        "test.md": "# Tests\n",
        "page.HTML": PAGE.encode("iso-8859-7"),
        "paper.pdf": pdf("First page.", "Second page."),
        "empty.txt": "",
        "scanned.pdf": encoded(picture(0), "PDF"),
        "locked.pdf": pdf("Secret.", encrypted=True),
        "cut.pdf": pdf("Lost.")[:150],
        "binary.txt": bytes(range(8)) * 9,
        "report.docx": "PK",
        "figure.png": encoded(picture(0), "PNG"),
    }
    for name, content in files.items():
        project.write(f"docs/{name}", content)
    result = project.configure(source={"kind": "documents", "path": "docs"}).run()

    table = project.data().table(["folder"]).set_index("key")
    assert table["text"][table["status"] == "kept"].to_dict() == {
        "a/plain.txt": "café\nend",
        "empty.txt": "",
        "page.HTML": "# Title\n\n## Greek\n\nA link & λ.",
        "paper.pdf": "First page.\n\nSecond page.",
        "test.md": "# Tests\n",
    }
    assert table["folder"]["a/plain.txt"] == "a"
    assert table["reason"][table["status"] == "failed"].str.partition(":")[0].to_dict() == {
        "binary.txt": "bad_text",
        "cut.pdf": "pdf_damaged",
        "locked.pdf": "pdf_encrypted",
        "scanned.pdf": "pdf_scanned",
    }
    assert any("passed over: 1 .docx." in warning for warning in result["warnings"])


def test_a_long_book_is_read_and_a_limit_can_still_be_set(project):
    project.write("docs/book.txt", "A line of a book.\n" * 70_000)
    project.write("docs/note.txt", "A note.")
    assert project.configure(source={"kind": "documents", "path": "docs"}).run()["kept"] == 2
    project.configure(limits={"max_text_bytes": 1000}).run()
    assert project.outcomes()["book.txt"][1].startswith("text_too_long")


def test_only_a_changed_pdf_is_read_again(project, monkeypatch):
    for number in range(4):
        project.write(f"docs/{number}.pdf", pdf(f"Page {number}."))
    project.configure(source={"kind": "documents", "path": "docs"}).run()
    read, text_of = [], formats.text_of
    monkeypatch.setattr(formats, "text_of", lambda *given: read.append(given[1]) or text_of(*given))
    project.write("docs/2.pdf", pdf("Another page."))
    project.run()
    assert read == ["2.pdf"]
    assert project.data().table()["text"].tolist() == [
        "Page 0.",
        "Page 1.",
        "Another page.",
        "Page 3.",
    ]


def test_init_drafts_chunks_and_prefixes_and_names_what_it_cannot_read(project):
    for name, content in {
        "a.md": prose(0),
        "b.pdf": pdf("B."),
        "c.docx": "PK",
        "d.jpg": jpeg(0),
    }.items():
        project.write(f"docs/{name}", content)
    call = project.cli("init", "docs")
    assert "passed over, as they cannot be read: 1 .docx, 1 .jpg" in call.out
    spec = yaml.safe_load(project.file.read_text())
    assert spec["source"] == {"kind": "documents", "path": "docs"}
    model = "intfloat/e5-small-v2"
    assert spec["text_embeddings"]["text"] == {
        "model": model,
        "prefix": "passage: ",
        "query_prefix": "query: ",
    }
    assert spec["chunks"]["passage"]["tokenizer"] == model
    assert spec["exports"]["passages"]["per"] == "passage"

    assert "source: documents" in project.cli("init", "docs/b.pdf", "--force").out
    assert "cannot be read: 1 .docx" in project.cli("init", "docs/c.docx", "--force").err


def test_a_dataset_of_images_with_notes_is_not_taken_for_documents(project):
    for name in ("README.md", "LICENSE.md", "notes.txt", "0.txt", "datasheet.pdf"):
        project.write(f"photos/{name}", "text")
    project.write("photos/0.jpg", jpeg(0))
    assert "source: folder" in project.cli("init", "photos").out
    assert (
        "source: documents" in project.cli("init", "photos", "--kind", "documents", "--force").out
    )


def test_every_command_takes_pipeline_yaml_unless_told_otherwise(tmp_path, models):
    docs = Documents(tmp_path, models, 2)
    assert docs.cli("run").status == 0
    docs.write("docs/1.md", "Changed.")
    docs.run()
    for words in (
        "plan",
        "verify",
        "history",
        "diff",
        "diff 1 2",
        "tag first",
        "why 1.md",
        "search ant",
        "report",
        "export --to again",
        "gc",
    ):
        assert docs.cli(*words.split()).status == 0, words
    assert "Give a query" in docs.cli("search", "pipeline.yaml").err
    assert docs.cli("--version").out.startswith("embedding-assets 0.")


@needs_lance
@pytest.mark.parametrize("kind", RAISED[:3])
def test_raising_a_code_version_redoes_that_work_and_computes_nothing(
    tmp_path, models, monkeypatch, kind
):
    docs = Documents(tmp_path, models, 1, kind="lance")
    docs.run()
    monkeypatch.setattr(kind, "code_version", kind.code_version + 1)
    with docs.graph() as graph:
        freshness = make_plan(graph).freshness
        assert not freshness.version(graph.exports[0], "all")
    assert computed(docs.run()) == {"it/passage": 0}
