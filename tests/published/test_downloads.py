"""Every address ends as an image or as a reason, and hosts are treated as they ask."""

import gzip
import hashlib
import io
import threading
import time
from email.utils import formatdate
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from embedding_assets.compute.inference import Inference
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.download import headers
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, encoded, jpeg, picture, read_tars
from tests.kit.project import computed
from tests.published.web import Web, dead_address, init_and_run


def redirect(to):
    return {"status": 302, "headers": {"Location": to}}


def test_every_row_is_accounted_for_among_hosts_that_misbehave(links, web):
    web.delay, large = 0.1, jpeg(9) + bytes(6000)
    web.serve("/moved.jpg", jpeg(1))
    web.serve("/a b é.jpg", jpeg(2))
    packed = {"body": gzip.compress(large), "headers": {"Content-Encoding": "gzip"}}
    robots = {"body": jpeg(4), "headers": [("X-Robots-Tag", "all"), ("X-Robots-Tag", "NoAI")]}
    theirs = {"body": jpeg(5), "headers": {"X-Robots-Tag": "otherbot: noindex, noai"}}
    cases = {
        "plain": (web.serve("/0.jpg", jpeg(0)), ""),
        "redirected": (web.serve("/r", redirect("moved.jpg")), ""),
        "spaces": (f" {web.address}/a b é.jpg ", ""),
        "flaky": (web.serve("/flaky", {"status": 503}, jpeg(3)), ""),
        "for another agent": (web.serve("/theirs", theirs), ""),
        "gone": (web.address + "/gone.jpg", "download_not_found"),
        "forbidden": (web.serve("/403", {"status": 403}), "download_refused"),
        "broken": (web.serve("/500", {"status": 500}), "download_server_error"),
        "busy": (web.serve("/429", {"status": 429}), "download_rate_limited"),
        "slow": (web.serve("/slow", {"delay": 20}), "download_timeout"),
        "cut": (web.serve("/cut", {"body": jpeg(6), "length": 4000}), "download_connection"),
        "dead": (dead_address() + "/a.jpg", "download_connection"),
        "unknown": ("http://nowhere.invalid/a.jpg", "download_dns"),
        "not tls": (web.address.replace("http", "https") + "/a.jpg", "download_tls"),
        "loop": (web.serve("/loop", redirect("/loop")), "download_redirects"),
        "large": (web.serve("/large", large), "download_too_large"),
        "endless": (web.serve("/endless", {"body": large, "length": False}), "download_too_large"),
        "bomb": (web.serve("/bomb", packed), "download_too_large"),
        "opted out": (web.serve("/robots", robots), "download_opted_out"),
        "page": (web.serve("/page", b"<html>Not here</html>"), "not_an_image"),
        "half": (web.serve("/half", jpeg(7)[:-200]), "image_truncated"),
        "malformed": ("http://[::1/a.jpg", "download_bad_url"),
        "blank": ("", "image_missing"),
    }
    for key, (url, _) in cases.items():
        links.add(key, url)
    result = links.options(timeout_seconds=1.5, max_bytes=5000, tries=2, max_redirects=2).run()
    assert links.codes() == {key: code for key, (_, code) in cases.items()}
    assert list(map(links.images().get, list(cases)[:5])) == [jpeg(n) for n in (0, 1, 2, 3, 5)]
    assert (result["kept"], result["failed"]) == (5, len(cases) - 5)
    assert result["downloads"] == {"requested": len(cases) - 1, "to_retry": 6}
    assert all(sent["User-Agent"].startswith("embedding-assets/") for *_, sent in web.log)
    asked = web.taken()
    assert [asked[p] for p in ("/0.jpg", "/gone.jpg", "/500", "/slow", "/loop")] == [1, 1, 2, 2, 3]


def test_init_then_run_gives_tars_of_the_original_bytes(project, web):
    rows = [
        {"URL": web.serve(f"/{n}.jpg", jpeg(n)), "TEXT": f"a photo of {n}", "page": web.address}
        for n in range(3)
    ]
    project.write("laion.csv", csv_text([*rows, rows[0] | {"TEXT": "once more"}]))
    samples = init_and_run(project, "laion.csv")
    assert [(samples[row["URL"]]["jpg"], samples[row["URL"]]["txt"]) for row in rows] == [
        (jpeg(0), b"a photo of 0\nonce more"),
        (jpeg(1), b"a photo of 1"),
        (jpeg(2), b"a photo of 2"),
    ]


def test_init_finds_the_addresses_of_a_table_with_no_header(project, web):
    urls = [web.serve(f"/{n}.jpg", jpeg(n)) for n in range(3)]
    project.write("cc.tsv", "".join(f"a photo of {n}\t{url}\n" for n, url in enumerate(urls)))
    assert [s["jpg"] for s in init_and_run(project, "cc.tsv").values()] == [*map(jpeg, range(3))]


def test_new_rows_alone_are_fetched_and_computed_and_the_vectors_are_right(links, web, models):
    links.add_photos(0, 1, 2, 3)
    exports = {"tars": {**links.spec["exports"]["tars"], "arrays": {"v.npy": "dino/image"}}}
    links.configure(image_embeddings={"dino": {"model": models.dino}}, exports=exports)
    assert links.plan()["downloads"] == {"requested": 4}
    assert not web.log
    links.run()
    web.taken()
    links.add_photos(4, 5, 6)
    links.add("twin", links.rows["0"]["url"])
    plan, result = links.plan(), links.run()
    assert plan["downloads"]["requested"] == result["downloads"]["requested"] == 3
    assert computed(plan) == computed(result) == {"dino/image": 3}
    assert web.taken() == {"/4.jpg": 1, "/5.jpg": 1, "/6.jpg": 1}
    for key, sample in read_tars(links / "shards").items():
        file = links.write("one.jpg", jpeg(int(key.replace("twin", "0"))))
        assert sample["jpg"] == file.read_bytes()
        assert_close(sample["v.npy"], reference.image_vector(models.dino, file))
    assert links.run()["downloads"]["requested"] == 0


def test_shards_that_are_at_work_together_fetch_a_shared_address_once(links, web):
    web.delay, url = 0.1, web.serve("/same.jpg", jpeg(0))
    for number in range(12):
        links.add(str(number), url)
    assert links.run()["kept"] == 12
    assert web.taken() == {"/same.jpg": 1}


def test_new_keys_for_the_same_addresses_keep_their_shards_and_fetch_nothing(links, web):
    links.add_photos(*range(24))
    links.run()
    web.taken()
    del links.spec["source"]["key"]
    result = links.configure().run()
    assert (result["kept"], result["shards"], web.taken()) == (24, 8, {})


def test_gates_act_before_a_fetch_and_loosening_one_fetches_what_it_admits(links, web):
    links.add_photos(0, 1, 2, 3, safe="yes", score=1)
    links.rows["1"]["safe"], links.rows["2"]["caption"], links.rows["3"]["score"] = "", "x", 0
    links.save()
    gates = [{"kind": "text_length", "min": 3}, {"kind": "where", "column": "score", "min": 1}]
    links.configure(source=links.spec["source"] | {"require": "safe"}, filters=gates).run()
    assert web.taken() == {"/0.jpg": 1}
    assert links.codes() == {"0": "", "1": "require", "2": "text_length", "3": "where"}
    links.configure(filters=gates[1:]).run()
    assert web.taken() == {"/2.jpg": 1}


def test_later_runs_try_a_transient_failure_a_bounded_number_of_times(links, web):
    links.add_photos(0)
    links.add("down", web.serve("/down", {"status": 502}))
    links.add("late", web.serve("/late", {"status": 502}, jpeg(1)))
    links.add("gone", web.address + "/gone")
    links.options(tries=1).run()
    web.taken()
    assert links.plan()["downloads"] == {"requested": 2}
    assert links.run()["downloads"] == {"requested": 2, "to_retry": 1}
    assert links.run()["downloads"] == {"requested": 1, "to_retry": 0}
    assert links.run()["downloads"] == {"requested": 0, "to_retry": 0}
    assert web.taken() == {"/down": 2, "/late": 1}

    web.serve("/down", jpeg(2))
    web.serve("/gone", jpeg(3))
    again = links.cli("run", "pipeline.yaml", "--retry-failed", "--json").json()
    assert (again["kept"], web.taken()) == (4, {"/down": 1, "/gone": 1})
    assert links.images() == dict(
        zip(["0", "late", "down", "gone"], map(jpeg, range(4)), strict=True)
    )


def test_each_try_waits_longer_than_the_last(links, web):
    links.add("0", web.serve("/0", {"status": 500}, {"status": 500}, jpeg(0)))
    links.options(backoff_seconds=0.1).run()
    first, second = (later - earlier for (_, earlier, _), (_, later, _) in pairwise(web.log))
    assert first >= 0.1
    assert second >= 0.2


def test_a_host_that_asks_for_a_pause_gets_no_request_during_it(links, web):
    links.add("0", web.serve("/0", {"status": 429, "headers": {"Retry-After": "1"}}, jpeg(0)))
    links.add_photos(1, 2)
    assert links.options(connections_per_host=1).run()["kept"] == 3
    assert web.log[1][1] - web.log[0][1] >= 1


def test_a_long_pause_is_left_to_a_run_after_it(links, web):
    later = formatdate(time.time() + 3600, usegmt=True)
    links.add_photos(0)
    links.add("1", web.serve("/1", {"status": 503, "headers": {"Retry-After": later}}, jpeg(1)))
    links.add_photos(2)
    links.options(connections_per_host=1).run()
    links.run()
    assert web.taken() == {"/0.jpg": 1, "/1": 1}
    with mock.patch("time.time", return_value=time.time() + 3700):
        assert links.run()["kept"] == 3


def test_a_host_with_a_quota_gives_all_its_images_over_more_runs_than_the_bound(links, web):
    quota = {"status": 429, "headers": {"Retry-After": "3600"}}
    links.add_photos(0)
    for number in range(1, 6):
        links.add(str(number), web.serve(f"/{number}", quota, jpeg(number)))
    links.configure(shard_size=10).options(connections_per_host=1)
    for hours in range(6):
        with mock.patch("time.time", return_value=time.time() + hours * 3700):
            assert links.run()["kept"] == 1 + hours


def test_no_host_gets_more_connections_than_its_limit(links, web):
    web.delay = 0.05
    links.add_photos(*range(18))
    links.options(connections_per_host=3).run()
    assert web.most_open == 3


def test_a_host_that_stops_answering_does_not_cost_a_time_out_for_each_address(links, web):
    with Web() as silent:
        silent.delay = 20
        for number in range(20):
            links.add(f"s{number}", f"{silent.address}/{number}.jpg")
        links.add_photos(0)
        links.configure(shard_size=100).options(
            connections_per_host=1, timeout_seconds=0.3, tries=1
        )
        assert links.run()["reasons"] == {"download_timeout": 20}
        assert len(silent.log) == 3


def test_an_outage_marks_nothing_as_dead(links, names):
    with Web() as web:
        for number in range(7):
            web.serve(f"/{number}.jpg", jpeg(number))
            links.add(str(number), f"http://photos.test:{web.server_port}/{number}.jpg")
        for _ in range(4):
            with pytest.raises(EmbeddingAssetsError, match="the network may be down"):
                links.run()
        assert not (links / "shards").exists()
        names["photos.test"] = "127.0.0.1"
        web.serve("/0.jpg", {"status": 500})
        assert links.run()["kept"] == 6

        del names["photos.test"]
        for _ in range(4):
            assert "retries are not counted" in "".join(links.run()["warnings"])
        names["photos.test"] = "127.0.0.1"
        web.serve("/0.jpg", jpeg(0))
        assert links.run()["kept"] == 7


def test_whole_shards_of_a_dead_host_are_no_outage(links):
    for number in range(12):
        links.add(f"d{number}", f"http://gone.invalid/{number}.jpg")
    links.add_photos(0)
    assert links.run()["reasons"] == {"download_dns": 12}


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_a_hash_column_is_checked_also_when_it_is_named_later(links, web, algorithm):
    for number in range(3):
        links.add_photos(number, hash=hashlib.new(algorithm, jpeg(number)).hexdigest().upper())
    links.add_photos(3, hash="")
    web.serve("/1.jpg", jpeg(8))
    links.run()
    web.taken()
    links.options(hash_column="hash").run()
    assert links.codes() == {"0": "", "1": "download_hash_mismatch", "2": "", "3": ""}
    assert web.taken() == {"/1.jpg": 1}


def test_large_images_are_shrunk_upright_and_small_ones_keep_their_bytes(links, web):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, clear = encoded(picture(1, (200, 100)), exif=exif), picture(2, (90, 180))
    clear.putalpha(128)
    links.add_photos(0)
    links.add("turned", web.serve("/t", turned))
    links.run()
    web.taken()
    links.add("clear", web.serve("/c", encoded(clear, "PNG")))
    links.options(max_side=60).run()
    assert web.taken() == {"/c": 1}
    images = {key: Image.open(io.BytesIO(data)) for key, data in links.images().items()}
    assert links.images()["0"] == jpeg(0)
    assert (images["clear"].size, images["clear"].mode) == ((30, 60), "RGBA")
    expected = picture(1, (200, 100)).rotate(-90, expand=True).resize((30, 60))
    assert np.abs(np.float32(images["turned"]) - np.float32(expected)).mean() < 5

    links.options(max_side=None).run()
    assert web.taken() == {"/c": 1}
    assert links.images() == {"0": jpeg(0), "turned": turned, "clear": encoded(clear, "PNG")}


def test_an_opt_out_that_was_not_respected_counts_once_it_is(links, web):
    links.add_photos(0)
    links.add("1", web.serve("/1", {"body": jpeg(1), "headers": {"X-Robots-Tag": "noimageai"}}))
    assert links.options(respect_opt_outs=False).run()["kept"] == 2
    assert links.options(respect_opt_outs=True).run()["reasons"] == {"download_opted_out": 1}
    assert web.taken() == {"/0.jpg": 1, "/1": 1}


@pytest.mark.parametrize(
    ("sent", "directive"),
    [
        (["nofollow", "NOINDEX"], "noindex"),
        (["Embedding-Assets: nofollow, noimageindex"], "noimageindex"),
        (["googlebot: nofollow, noindex"], ""),
        (["googlebot: noindex", "noai"], "noai"),
        (["max-snippet: 20, noai"], "noai"),
        (["max-image-preview: none"], ""),
        (["unavailable_after: Fri, 25 Jun 2027 15:00:00 GMT, noai"], "noai"),
        (["none"], "none"),
    ],
)
def test_an_opt_out_is_read_as_hosts_write_it(sent, directive):
    assert headers.opt_out(sent) == directive


def test_the_model_works_on_one_shard_while_another_is_still_downloading(links, web, models):
    model_ran, run = threading.Event(), Inference.run
    links.add_photos(0, 1, 2)
    links.add("3", web.serve("/3", {"body": jpeg(3), "until": model_ran}))
    links.configure(image_embeddings={"dino": {"model": models.dino}})
    open_then = []

    def watched(*arguments):
        open_then.append(web.open)
        model_ran.set()
        return run(*arguments)

    with mock.patch.object(Inference, "run", watched):
        assert links.options(timeout_seconds=60).run()["kept"] == 4
    assert open_then[0] == 1


def test_mistakes_are_named(links):
    links.add_photos(0)
    assert (
        "unknown column 'sha'" in links.options(hash_column="sha").cli("plan", "pipeline.yaml").err
    )
    assert "add `download: {}`" in links.configure(download=False).cli("plan", "pipeline.yaml").err
    links.configure(source={"kind": "folder", "path": "."}, download={})
    assert "it needs a table" in links.cli("plan", "pipeline.yaml").err


def test_a_template_may_hold_the_host_and_a_bare_section_turns_downloads_on(links, web):
    links.add_photos(0)
    links.spec["source"]["images"] = {"image": web.address + "/{id}.jpg"}
    assert links.configure().run()["kept"] == 1
    assert links.configure(download=None).graph().downloads is not None
