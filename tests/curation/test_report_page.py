"""What the report's page says, against what runs of the pipeline do."""

import json
import re
import sys

import numpy as np
import pytest
import yaml
from PIL import ImageColor

from tests.curation.takedowns import Takedowns
from tests.kit.browser import browser_page, screenshot
from tests.kit.data import jpeg, read_tars

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page():
    with browser_page() as found:
        found.set_default_timeout(20_000)
        yield found


def texts(project, lengths, *filters):
    """A sample `k00`, `k01`, ... for each number of words. A list gives several candidates."""
    rows = [
        {"id": f"k{row:02d}", "text": ["word " * n for n in ([ns] if isinstance(ns, int) else ns)]}
        for row, ns in enumerate(lengths)
    ]
    project.write("texts.jsonl", "\n".join(map(json.dumps, rows)))
    source = {"kind": "table", "path": "texts.jsonl", "key": "id", "texts": {"text": "text"}}
    return project.configure(source=source, shard_size=5, filters=list(filters))


def words(**limits):
    return {"kind": "text_length", "unit": "words", **limits}


def show(page, project, name):
    project.run()
    assert project.cli("report", "pipeline.yaml").status == 0
    page.goto((project / "report.html").as_uri())
    return page.locator(f"#filter-{name}")


def keys(section, part):
    return sorted(section.locator(f"{part} .key").all_inner_texts())


def kept(project):
    return sorted(key for key, (status, _) in project.outcomes().items() if status == "kept")


def count(section):
    return int(section.locator(".count").inner_text())


def test_under_a_maximum_the_sample_shown_as_dropped_is_the_one_that_was(page, project):
    section = show(page, texts(project, [3, 5, 11, 14, []], words(max=11)), "text_length")
    assert keys(section, ".side.filtered") == ["k03"]
    assert keys(section, ".side.kept") == ["k00", "k01", "k02"]
    assert kept(project) == ["k00", "k01", "k02", "k04"]
    assert section.locator(".verdict").inner_text() == "A maximum of 11 keeps 4 of 5 (80%)."


def test_a_sample_that_another_limit_dropped_is_never_shown_as_kept(page, project):
    lengths = [1, 3, 20, [2, 30], [4, 30], []]
    section = show(page, texts(project, lengths, words(min=3, max=11)), "text_length")
    assert keys(section, ".side.kept") == kept(project) == ["k01", "k04"]
    assert keys(section, ".side.filtered") == ["k00", "k03"]
    assert keys(section, ".others") == ["k02", "k05"]
    screenshot(page, "report-two-limits", full_page=True)


def test_on_a_phone_a_slider_stays_put_and_the_orange_text_is_legible(page, project):
    section = show(page, texts(project, range(1, 120), words(min=3)), "text_length")
    size, slider, tops = page.viewport_size, section.locator("input[type=range]"), set()
    page.set_viewport_size({"width": 375, "height": 700})
    for key in ("Home", "PageUp", "PageUp", "End"):
        slider.press(key)
        tops.add(slider.evaluate("e => e.getBoundingClientRect().top + scrollY"))
    page.set_viewport_size(size)
    assert len(tops) == 1

    def luminance(name):
        colour = page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")
        levels = np.array(ImageColor.getrgb(colour.strip())) / 255
        return ((levels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    assert min(map(luminance, ("page", "panel", "well"))) / luminance("filtered") >= 4.5


def test_a_gate_on_the_aspect_alone_invents_no_minimum(page, project):
    for name, size in {"a": (20, 20), "b": (40, 40), "c": (50, 50), "wide": (200, 60)}.items():
        project.write(f"in/{name}.jpg", jpeg(0, size))
    gate = {"kind": "image_size", "max_aspect": 2}
    project.configure(source={"kind": "folder", "path": "in"}, filters=[gate])
    section = show(page, project, "image_size")
    assert keys(section, ".side.kept") == kept(project) == ["a.jpg", "b.jpg", "c.jpg"]
    assert keys(section, "figure.filtered") == ["wide.jpg"]


@pytest.mark.parametrize("best", ["highest", "lowest"])
def test_a_fraction_with_tied_scores_shows_what_the_run_kept(page, project, best):
    top = {"kind": "top_fraction", "score": "text_length", "fraction": 0.5, "best": best}
    texts(project, [4, 9, 4, 4, 1, 4, 8, 4, 2], words(min=1), top)
    section = show(page, project, "top_fraction")
    assert section.locator(".verdict").inner_text() == "A fraction of 0.5 keeps 5 of 9 (55.6%)."
    assert keys(section, ".side.kept") == kept(project)
    screenshot(page, f"report-fraction-{best}", full_page=True)


@pytest.mark.parametrize(
    "filters",
    [
        [words(max=6)],
        [words(min=2, max=6, name="yes")],
        [words(max=99), {"kind": "top_fraction", "score": "text_length", "fraction": 0.33}],
    ],
    ids=["max", "both", "fraction"],
)
def test_the_line_under_a_slider_gives_a_run_with_the_count_beside_it(page, project, filters):
    texts(project, [4, 9, 4, 4, 1, [2, 8], 6, 4, [], 7], *filters)
    section = show(page, project, filters[-1].get("name", filters[-1]["kind"]))
    slider, counts = section.locator("input"), set()
    last = int(slider.get_attribute("max"))
    for position in (0, last // 2, last):
        slider.fill(str(position))
        project.configure(
            filters=filters[:-1] + yaml.safe_load(section.locator(".line").inner_text())
        )
        project.run()
        assert count(section) == len(kept(project))
        assert set(keys(section, ".side.kept")) <= set(kept(project))
        assert not set(keys(section, ".side.filtered")) & set(kept(project))
        counts.add(count(section))
    assert len(counts) == 3


def test_a_plugin_that_only_scores_drops_nothing_and_its_line_is_one_option(
    page, project, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write(
        "tiny_score.py",
        "from embedding_assets.plugins import Filter\n"
        "class Tiny(Filter):\n"
        "    scale: float\n"
        "    def score(self, sample): return self.scale * int(sample.key[1:])",
    )
    entry = {"kind": "tiny_score:Tiny", "scale": 1e-6}
    section = show(page, texts(project, [1] * 4, entry), "tiny")
    assert section.locator(".side.filtered h3").inner_text() == "Below: 2 would be dropped"
    option = yaml.safe_load(section.locator(".line").inner_text())
    assert isinstance(option["threshold"], float)
    project.configure(filters=[entry | option]).run()
    assert keys(section, ".side.kept") == kept(project) == ["k02", "k03"]


@pytest.mark.parametrize("width", [1440, 360])
def test_a_list_that_is_cut_short_says_how_many_more_there_are(page, project, width):
    for number in range(16):
        project.write(f"in/{number}.jpg", jpeg(number, (20, 20)) if number < 9 else jpeg(0))
        project.write(f"in/bad{number % 7}.jpg", "not an image")
    filters = [{"kind": "image_size", "min_side": 30}, {"kind": "duplicates"}]
    project.configure(source={"kind": "folder", "path": "in"}, filters=filters)
    page.set_viewport_size({"width": width, "height": 900})
    show(page, project, "image_size")
    for part, shown, more in ((".side.filtered", 6, 3), (".group", 5, 2), ("#failures", 5, 2)):
        assert page.locator(f"{part} figure:visible").count() == shown
        assert page.locator(f"{part} .more").all_inner_texts() == [f"and {more} more"]
    screenshot(page, f"report-more-{width}", full_page=True)


def test_the_heading_shows_the_date_as_text(page, project):
    show(page, texts(project, [1], words(min=1)), "text_length")
    html = (project / "report.html").read_text()
    before, data, after = re.fullmatch(r'(.*id="data">)(.*?)(</script>.*)', html, re.S).groups()
    dated = json.dumps(json.loads(data) | {"date": "<b>1 May</b>"}).replace("<", "\\u003c")
    page.goto(project.write("dated.html", before + dated + after).as_uri())
    assert page.locator("header p").inner_text().endswith("on 1 shard, <b>1 May</b>")


def test_copies_across_splits_are_shown_and_excluded_images_are_not(page, tmp_path, models):
    photos = Takedowns(tmp_path / "photos", models)
    for row in photos.rows:
        row["part"] = "<b>val" if row["id"] in ("copy", "near") else "train"
    photos.save()
    gate = {"kind": "where", "column": "id", "not_equals": "0003"}
    photos.list_keys("0002").exclude(before=[gate], near=True).configure(splits={"column": "part"})
    section = show(page, photos, "exclude")
    assert keys(section, ".others") == ["0002"]
    assert section.locator("img").count() == 0
    assert keys(page.locator("#filter-where"), ".others") == ["0003"]
    splits = page.locator("#splits")
    assert keys(splits, ".group") == ["0001", "0001", "copy", "near"]
    assert splits.locator(".score").all_inner_texts() == ["<b>val", "train"] * 2
    screenshot(page, "exclusions", full_page=True)


def test_marks_are_saved_as_lists_and_the_next_run_exports_those_decisions(page, photos):
    filters = [
        {"kind": "clusters", "column": "dino/image", "count": 2},
        {"kind": "diverse", "column": "dino/image", "count": 4},
    ]
    section = show(page, photos.configure(filters=filters), "clusters")
    picked = kept(photos)
    other = min({row["id"] for row in photos.rows} - set(picked))
    assert section.locator(".map i").count() == len(keys(section, ".sheet")) == 8
    assert section.locator(".sheet").count() == 2

    def card(key):
        return section.locator("figure", has_text=key).filter(has=page.locator(".marks"))

    card(other).get_by_label("keep").click()
    card(picked[0]).press("d")
    card(picked[1]).press("d")
    card(picked[1]).press("u")
    size = page.viewport_size
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    for choice in ("keep", "drop"):
        with page.expect_download() as download:
            page.locator(f"#save-{choice}").click()
        download.value.save_as(photos / download.value.suggested_filename)
    page.set_viewport_size(size)

    photos.configure(overrides={"keep": "keep.txt", "drop": "drop.txt"})
    show(page, photos, "clusters")
    assert read_tars(photos / "shards").keys() == {*picked[1:], other}
    assert card(other).get_attribute("data-mark") == "keep"
