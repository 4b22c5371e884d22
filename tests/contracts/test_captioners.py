"""Every kind of captioner. A new kind fails here until `VARIANTS` gives options for it."""

import pytest

from embedding_assets.encoders.captioner import CAPTIONER_KINDS
from embedding_assets.encoders.models.generating import ImageTextToText
from tests.captions import tiny
from tests.kit.data import csv_text, jpeg
from tests.kit.project import computed

VARIANTS = {"transformers": [tiny.llava, tiny.idefics]}
CASES = [pytest.param(k, save, id=save.__name__) for k in CAPTIONER_KINDS for save in VARIANTS[k]]
SIZES = [(40, 30), (40, 30), (30, 40), (90, 20), (40, 30), (44, 33), (16, 16), (40, 30)]


@pytest.mark.parametrize(("kind", "save"), CASES)
def test_a_batch_gives_the_texts_of_a_plain_loop(project, models, monkeypatch, kind, save):
    model, sizes, generate = models.made_by(save), [], ImageTextToText.forward
    rows = [{"id": number, "hint": "dog " * number + "x"} for number in range(len(SIZES))]
    paths = [project.write(f"{n}.jpg", jpeg(n, size)) for n, size in enumerate(SIZES)]
    project.write("rows.csv", csv_text(rows))
    options = {"kind": kind, "model": model, "prompt": "Is it {hint}?", "max_new_tokens": 16}
    project.configure(
        source={"kind": "table", "path": "rows.csv", "key": "id", "images": {"image": "{id}.jpg"}},
        generated_texts={"auto": options},
    )
    monkeypatch.setattr(
        ImageTextToText, "forward", lambda m, b: sizes.append(len(b["rows"])) or generate(m, b)
    )
    assert computed(project.run()) == {"auto/image": len(SIZES)}

    expected = [
        tiny.plain_caption(model, path, f"Is it {row['hint']}?", 16)
        for path, row in zip(paths, rows, strict=True)
    ]
    assert project.data().table()["auto"].tolist() == expected
    assert len(set(expected)) == len(SIZES)
    assert len(set(map(len, expected))) > 1
    assert max(sizes) > 4

    rows[0]["id"] = 99
    paths[0].rename(project / "99.jpg")
    project.write("rows.csv", csv_text(rows))
    monkeypatch.setattr(CAPTIONER_KINDS[kind], "load", None)
    assert computed(project.run()) == {"auto/image": 0}
    assert project.data().table()["auto"].tolist() == expected
