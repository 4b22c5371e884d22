"""The report's data against the dataset's table, and the page in Chromium."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from embedding_assets.core.options import Limits
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.filters.caption_similarity import CaptionSimilarity
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.report.cards import MOST_CARDS, Cards
from embedding_assets.report.findings import Findings
from embedding_assets.report.page import render
from embedding_assets.report.sections import sections
from embedding_assets.store.decisions import Decision
from embedding_assets.store.fields import ImageField
from tests.kit.browser import browser_page, screenshot
from tests.kit.data import encoded, jpeg, picture
from tests.kit.project import Photos

SCRIPT = "</script><script>document.title='ran'</script><img src=x onerror=alert(1)><!-- $data"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


def report(project):
    call = project.cli("report", "pipeline.yaml")
    assert call.status == 0, call.err
    return data_of((project / "report.html").read_text())


@pytest.fixture(scope="module")
def curated(tmp_path_factory, models):
    photos = Photos(tmp_path_factory.mktemp("report"), models, count=24, shard_size=10)
    photos.write("img/0001.jpg", b"not an image")
    photos.write("img/0002.jpg", jpeg(2, (20, 30)))
    photos.write("img/0015.jpg", jpeg(3))
    photos.write("img/0022.jpg", encoded(picture(3, (96, 80))))
    photos.edit_caption("0005", SCRIPT)
    photos.edit_caption("0006", "")
    photos.spec["filters"] += [
        {"kind": "duplicates", "column": "dino/image", "threshold": 0.995},
        {"kind": "top_fraction", "score": "caption_similarity", "fraction": 0.5},
        {"kind": "image_size", "min_side": 30, "max_aspect": 2},
    ]
    photos.configure().run()
    return photos


def test_the_funnel_the_counts_and_the_groups_are_those_of_the_table(curated, models):
    data, table = report(curated), curated.data().table()
    assert [(loss["code"], loss["count"]) for loss in data["losses"]] == [
        ("not_an_image", 1),
        ("no_text", 1),
        ("image_size", 1),
        ("duplicates", 2),
        ("top_fraction", 9),
    ]
    assert [entry["reached"] for entry in data["filters"]] == [22, 21, 21, 19]
    for entry in data["filters"]:
        slider, scores = entry["slider"], table[entry["name"]]
        assert slider["above"] == [(scores > stop).sum() for stop in slider["stops"]]
    size, _, copies, top = data["filters"]
    assert (size["slider"]["exact"], top["slider"]["exact"]) == (False, True)
    assert top["slider"]["above"][top["slider"]["start"]] == (table["status"] == "kept").sum()
    (group,) = copies["groups"]
    keys = [data["cards"][card]["key"] for card in (group["kept"], *group["copies"])]
    assert keys == ["0022", "0003", "0015"]
    assert SCRIPT in [card["text"] for card in data["cards"]]

    dino = data["columns"][-1]
    segments = (curated / "store/embeddings/dino").rglob("*.h5")
    assert (dino["model"], dino["bytes"]) == (models.dino, sum(p.stat().st_size for p in segments))
    tars = sum(path.stat().st_size for path in (curated / "shards").glob("*.tar"))
    assert [(e["files"], e["bytes"], e["behind"]) for e in data["exports"]] == [(3, tars, False)]


def test_what_is_not_up_to_date_is_never_reported_as_if_it_were(photos):
    gate = {"kind": "text_length", "min": 3}
    photos.configure(text_embeddings={}, image_embeddings={}, filters=[gate], exports={})
    assert "nothing to report" in photos.cli("report", "pipeline.yaml").err
    photos.run()
    assert photos.cli("report", "pipeline.yaml", "-o", "photos.csv").status == 2
    photos.write("img/0001.jpg", jpeg(77))
    (photos / "store/selection/00002.parquet").unlink()
    data = report(photos)
    assert data["samples"] == 6
    assert [warning[:14] for warning in data["warnings"]] == [
        "1 shard(s) are",
        "1 image(s) hav",
        "The source has",
    ]
    gate["min"] = 4
    assert "nothing to report" in photos.configure().cli("report", "pipeline.yaml").err


def test_a_column_counts_only_the_shards_that_are_reported(photos):
    photos.run()
    (photos / "store/selection/00002.parquet").unlink()
    assert [column["samples"] for column in report(photos)["columns"]] == [6, 6, 6]


@pytest.mark.slow
def test_the_slider_counts_as_the_data_does_and_a_script_stays_text(curated):
    report(curated)
    scores = curated.data().table().set_index("key")["caption_similarity"].dropna()
    with browser_page() as page:
        events = []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: events.append(request.url))
        page.goto((curated / "report.html").as_uri())
        section = page.locator("#filter-caption_similarity")
        slider, counts, texts = section.locator("input"), set(), set()
        last = int(slider.get_attribute("max"))
        for stop in range(last, 0, -3):
            slider.fill(str(stop))
            slider.press("ArrowLeft")
            threshold = float(section.locator(".threshold").inner_text())
            above = scores[scores > threshold].sort_values()
            below = scores[scores <= threshold].sort_values(ascending=False)
            assert int(section.locator(".count").inner_text()) == len(above)
            assert section.locator(".side.kept .key").all_inner_texts() == list(above.index[:6])
            assert section.locator(".side.filtered .key").all_inner_texts() == list(below.index[:6])
            counts.add(len(above))
            texts.update(section.locator(".text").all_text_contents())
            if below.empty:
                break
        assert len(counts) > 3
        assert SCRIPT in texts
        assert page.title() == "photos: embedding-assets report"
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert "at most" in page.locator("#filter-image_size .verdict").inner_text()
        screenshot(page, "report-laptop", full_page=True)
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        screenshot(page, "report-phone", full_page=True)
        assert events == [(curated / "report.html").as_uri()]


class _Hardest:
    """A store in which every image is noise, and every text is long and must be escaped."""

    def __init__(self):
        noise = np.random.default_rng(0).integers(0, 256, (160, 160, 3), np.uint8)
        data, text = encoded(Image.fromarray(noise), "PNG"), "<" * 5000
        sample = Sample("", {"caption": [text]}, {"image": ImageRef("", digest="0")})
        decision = Decision("", {"caption": [0]}, "filtered", text)
        self.view = SimpleNamespace(
            samples=_Always(sample),
            decisions=_Always(decision),
            read_image=lambda _: data,
            fields={"image": ImageField("image")},
        )

    def open(self, _):
        return nullcontext(self.view)


class _Always:
    def __init__(self, value):
        self.value = value

    def __getitem__(self, _):
        return self.value


@pytest.mark.slow
def test_a_million_rows_give_exact_counts_in_under_20_megabytes():
    similarity = CaptionSimilarity(
        kind="similarity", image="a/image", text="b/caption", threshold=0
    )
    findings = Findings([similarity, Duplicates(kind="duplicates")])
    scores = np.random.default_rng(0).normal(0.05, 0.04, 1_000_000)
    for number, score in enumerate(scores.tolist()):
        decision = Decision(f"{number:<<200}", {}, scores={"similarity/caption": [score]})
        if score <= 0:
            decision.reject("filtered", "similarity")
        elif number % 10 == 0:
            decision.reject("filtered", f"duplicates: copy of {number % 7000 + 1:<<200}")
        findings.add(f"{number // 1000:05d}", decision, passed=decision.status == "kept")
    cards = Cards()
    data = sections(findings, cards, lambda keys: {"00000": keys.to_pylist()})
    cards.fill(_Hardest(), Limits())
    page = render(data, cards)
    assert len(page) < 20_000_000
    # Also with the most cards that any report has.
    assert len(page) / len(cards.cards) * MOST_CARDS < 20_000_000
    slider = data_of(page.decode())["filters"][0]["slider"]
    assert slider["above"] == [(scores > stop).sum() for stop in slider["stops"]]
    shown = np.array([example["score"] for example in slider["examples"]])
    assert all(scores[scores > stop].min() in shown for stop in slider["stops"])
