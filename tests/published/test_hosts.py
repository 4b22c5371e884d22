"""Hosts that limit, cut, redirect or compress, and clusters that reach them through a proxy."""

import base64
import hashlib
import time
from collections import Counter

import brotli
import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.rate_limits import wait_asked_for
from tests.kit.data import csv_text, jpeg, read_tars
from tests.published.web import Handler, Server, Web
from tests.safe.kit import TARS


def download(project, rows, shard_size=1000, **options):
    project.write("t.csv", csv_text([r if isinstance(r, dict) else {"url": r} for r in rows]))
    source = {"kind": "table", "path": "t.csv", "images": {"image": "{url}"}}
    options = {"allow_private": True, "backoff_seconds": 0.01, **options}
    return project.configure(
        source=source, download=options, shard_size=shard_size, exports=TARS
    ).run()


def test_a_host_that_answers_429_with_no_wait_is_slowed_until_all_arrive(project):
    answered = Counter()

    class Limited(Handler):
        def do_GET(self):
            answered[window := int(5 * time.monotonic())] += 1
            self.reply(*((200, jpeg(0)) if answered[window] <= 8 else (429,)))

    with Server(Limited) as host:
        assert download(project, [f"{host.address}/{n}.jpg" for n in range(120)])["kept"] == 120


def test_a_download_that_was_cut_with_no_length_is_asked_for_again(project, web):
    cut, whole = ({"body": data, "length": False} for data in (jpeg(0)[:-300], jpeg(0)))
    address = web.serve("/a.jpg", cut, whole)
    download(project, [address])
    assert read_tars(project / "tars")[address]["jpg"] == jpeg(0)


def test_a_picture_that_many_addresses_redirect_to_fails_in_every_shard(project, web):
    def moved(path, to):
        return web.serve(path, {"status": 302, "headers": {"Location": to}})

    gone = [moved(f"/gone{n}.jpg", web.serve("/unavailable.png", jpeg(99))) for n in range(8)]
    good = [moved(f"/{n}.jpg", web.serve(f"/cdn/x{n}.jpg", jpeg(n))) for n in range(5)]
    rows = [gone[0], *good, *gone[1:]]
    assert download(project, rows, shard_size=6)["reasons"] == {"download_placeholder": 8}
    assert set(read_tars(project / "tars")) == set(good)
    assert "/unavailable.png" in project.cli("why", "pipeline.yaml", gone[0]).out
    assert "/cdn/x0.jpg" in project.cli("why", "pipeline.yaml", good[0]).out
    assert download(project, rows, shard_size=6, keep_placeholders=True)["kept"] == 13


@pytest.mark.parametrize(
    ("written", "requested"),
    [
        ("/a b/é%2F%7E.jpg?q=a%2Bb c&r=%3D#part", "/a%20b/%C3%A9%2F%7E.jpg?q=a%2Bb%20c&r=%3D"),
        ("/x/../a\\b[1]|.jpg?{a}", "/a/b[1]|.jpg?{a}"),
    ],
)
def test_an_address_is_requested_as_a_browser_requests_it(project, web, written, requested):
    download(project, [web.address + written, web.serve("/ok.jpg", jpeg(0))])
    assert {p.replace("%7C", "|") for p in web.taken()} == {requested, "/ok.jpg"}


def test_a_proxy_is_used_and_private_addresses_stay_refused(project, web, names, monkeypatch):
    names["private.example"] = "127.0.0.1"
    web.serve(public := "http://photos.example/a.jpg", jpeg(0))
    monkeypatch.setenv("HTTP_PROXY", web.address)
    private = [
        f"http://{host}/a.jpg"
        for host in ("private.example", "127.0.0.1", "2130706433", "intranet")
    ]
    result = download(project, [public, *private], allow_private=False)
    assert (result["reasons"], web.taken()) == ({"download_private": 4}, {public: 1})

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Web() as direct:
        assert download(project, [public, direct.serve("/b.jpg", jpeg(1))])["kept"] == 2
    assert not web.taken()


def test_a_hash_in_base64_is_read_and_a_column_of_no_hashes_is_refused_first(project, web):
    address = web.serve("/a.jpg", jpeg(0))
    with pytest.raises(PipelineError, match="no MD5"):
        download(project, [{"url": address, "h": -(7 << 59)}], hash_column="h")
    assert not web.taken()
    digest = base64.b64encode(hashlib.md5(jpeg(0)).digest()).decode()
    rows = [{"url": address, "h": digest}, {"url": web.serve("/b.jpg", jpeg(1)), "h": digest}]
    assert download(project, rows, hash_column="h")["reasons"] == {"download_hash_mismatch": 1}


def test_an_answer_compressed_with_brotli_is_unpacked(project, web):
    page = {"body": brotli.compress(jpeg(0)), "headers": {"Content-Encoding": "br"}}
    download(project, [address := web.serve("/a.jpg", page)])
    assert read_tars(project / "tars")[address]["jpg"] == jpeg(0)


def test_a_wait_is_read_from_rate_limit_and_from_an_asctime_date_in_gmt(monkeypatch):
    assert wait_asked_for({"RateLimit": '"api";r=0;t=55, "day";r=9;t=8000'}) == 55
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        wait = wait_asked_for({"Retry-After": time.asctime(time.gmtime(time.time() + 600))})
    time.tzset()
    assert wait == pytest.approx(600, abs=30)
