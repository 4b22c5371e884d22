"""A run of one encoder, named `it`, over a few inputs keyed "0", "1", ..."""

from embedding_assets import load_encoder
from tests.kit.data import csv_text


def store_texts(project, texts, **options):
    """The main array of each kept text."""
    project.write("rows.csv", csv_text([{"id": n, "text": text} for n, text in enumerate(texts)]))
    return _run(project, "text", {"texts": {"text": "text"}}, options)


def store_images(project, files, **options):
    project.write("rows.csv", csv_text([{"id": n} for n in range(len(files))]))
    for number, data in enumerate(files):
        project.write(f"{number}.img", data)
    return _run(project, "image", {"images": {"image": "{id}.img"}}, options)


def _run(project, field, fields, options):
    project.configure(
        source={"kind": "table", "path": "rows.csv", "key": "id", **fields},
        compute={"device": "cpu"},
        **{f"{field}_embeddings": {"it": options}},
    ).run()
    data = project.data()
    return [data.get(key, f"it/{field}") for key in data.table().query("status == 'kept'")["key"]]


def loaded(project, field, **options):
    """The same encoder from `load_encoder`, with no run."""
    fields = {"texts": {"text": "text"}} if field == "text" else {"images": {"image": "{id}.img"}}
    project.configure(
        source={"kind": "table", "path": "rows.csv", "key": "id", **fields},
        compute={"device": "cpu"},
        **{f"{field}_embeddings": {"it": options}},
    )
    return load_encoder(project.file, "it")
