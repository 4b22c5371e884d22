"""An S3 server that fails single requests, and jobs that lose their locks."""

import json
import re
import sys
import threading
from collections import Counter

import pytest

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.store import leases
from embedding_assets.store import s3 as remote
from tests.kit.dagster import wait_for
from tests.services.servers import KEY, refusal

pytestmark = pytest.mark.services

# Writes `size` bytes. With a `hold` file, it marks that file and waits until it is gone.
FILLER = """
import time
from pathlib import Path
from embedding_assets import plugins

class Filler(plugins.Export):
    suffix = ".bin"
    size: int
    folder: str

    def write(self, samples, file):
        if (hold := Path(self.folder, "hold")).exists():
            hold.write_text("writing")
        while hold.exists():
            time.sleep(0.05)
        file.write(b"x" * self.size)
"""


@pytest.fixture
def filled(bucket, monkeypatch):
    """One photo and no model, exported as `out/00000.bin`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(remote, "_PAUSES", [0.01] * 3)

    def make(size=5, path=None):
        photos = bucket(count=1)
        (photos / "filler.py").write_text(FILLER)
        export = {"kind": "filler:Filler", "size": size, "folder": str(photos.root)}
        export["path"] = path or f"s3://{photos.prefix}/out"
        nothing = {"text_embeddings": {}, "image_embeddings": {}, "filters": []}
        return photos.configure(exports={"out": export}, **nothing)

    return make


def fail(relay, pattern, answer, times):
    """Give `answer` to the first requests that match. Returns every request's first line."""
    lines, failed = [], []

    def intercept(head):
        lines.append(head.partition("\r")[0])
        if re.match(pattern, head) and len(failed) < times:
            failed.append(head)
            return answer
        return None

    relay.intercept = intercept
    return lines


@pytest.mark.parametrize("answer", [refusal(500, "InternalError"), b""], ids=["500", "cut off"])
def test_a_part_that_fails_is_the_only_one_sent_again(filled, relay, answer):
    size = 101 << 20
    photos = filled(size)
    lines = fail(relay, r"put \S+partnumber=2", answer, times=2)
    photos.run()
    assert Counter(re.findall(r"partnumber=(\d)", "".join(lines))) == {"1": 1, "2": 3, "3": 1}
    assert photos.s3.cat(f"{photos.prefix}/out/00000.bin").count(b"x") == size


@pytest.mark.parametrize(
    ("pattern", "answer"),
    [
        (r"put \S+\.bin", refusal(400, "IncompleteBody")),
        (r"put \S+\.bin", refusal(400, "RequestTimeout")),
        (r"put \S+\.bin", refusal(409, "OperationAborted")),
        (r"put \S+/locks/", refusal(409, "ConditionalRequestConflict")),
        (r"get \S+photos\.csv", refusal(429, "TooManyRequests")),
        (r"get \S+photos\.csv", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nid,fi"),
    ],
    ids=["incomplete", "timeout", "aborted", "conflict", "throttled", "half a download"],
)
def test_a_transient_error_is_tried_again(filled, relay, pattern, answer):
    photos = filled()
    lines = fail(relay, pattern, answer, times=2)
    assert photos.run()["kept"] == 1
    assert sum(bool(re.match(pattern, line)) for line in lines) >= 3
    assert photos.s3.cat(f"{photos.prefix}/out/00000.bin") == b"xxxxx"


@pytest.mark.parametrize(
    ("pattern", "status", "code", "tries", "remedy"),
    [
        (r"put \S+\.bin", 400, "IncompleteBody", 4, "keeps failing"),
        (r"put \S+\.bin", 409, "OperationAborted", 4, "keeps failing"),
        (r"put \S+\.bin", 409, "InvalidBucketState", 1, "Look the code up"),
        (r"put \S+/locks/", 501, "NotImplemented", 1, "needs conditional writes"),
        (r"get \S+photos\.csv", 403, "InvalidObjectState", 1, "archived. Restore it"),
        (r"\w+ \S+photos\.csv", 400, "ExpiredToken", 2, "have expired"),  # A HEAD, then a GET.
    ],
)
def test_an_error_gives_the_servers_code_and_never_its_words(
    filled, relay, pattern, status, code, tries, remedy
):
    photos = filled()
    lines = fail(relay, pattern, refusal(status, code), times=99)
    call = photos.cli("run", "pipeline.yaml", "--job-offset=0", "--job-count=1")
    assert call.status == 1
    assert f"({status} {code})" in call.err
    assert remedy in call.err
    assert KEY not in call.err
    assert sum(bool(re.match(pattern, line)) for line in lines) == tries


THIEF = json.dumps(["token", "another host", 1, 0]).encode()


def run_while(photos, interference):
    """Run, with `interference` done while the export is being written."""
    ended = threading.Event()

    def interfere():
        try:
            wait_for(lambda: ended.is_set() or (photos / "hold").read_text(), "the export")
            if not ended.is_set():
                interference()
        finally:
            (photos / "hold").unlink()

    (photos / "hold").touch()
    thread = threading.Thread(target=interfere)
    thread.start()
    try:
        return photos.run()
    finally:
        ended.set()
        thread.join()


def test_a_renewal_never_overwrites_a_lock_that_was_taken_a_moment_before(
    filled, relay, monkeypatch
):
    photos, requests = filled(), []
    lock = f"{photos.prefix}/store/locks/00000"
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.2)

    def take_as_it_is_renewed(head):
        if head.startswith(f"put /{lock} ") and not requests:
            photos.s3.pipe(lock, THIEF)
            requests.append(head)
        elif requests:
            requests.append(head)

    def interference():
        relay.intercept = take_as_it_is_renewed
        # Each renewal of the job's own lease is a pause in which the holder gets its answer.
        wait_for(lambda: sum(bool(re.match(r"put \S+/jobs/", r)) for r in requests) > 5, "renewals")

    with pytest.raises(EmbeddingAssetsError, match=r"has lost its lock \S+/locks/00000"):
        run_while(photos, interference)
    assert photos.s3.cat(lock) == THIEF
    assert not photos.below("out")


@pytest.mark.parametrize("lost", ["locks", "jobs"])
def test_a_job_that_was_suspended_and_lost_a_lease_writes_nothing_even_to_a_disk(
    filled, monkeypatch, lost
):
    photos = filled(path="out")
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 9999)

    def interference():
        photos.s3.rm(photos.below(f"store/{lost}"))
        monkeypatch.setattr(leases, "_TRUSTED_SECONDS", 0, raising=False)

    with pytest.raises(EmbeddingAssetsError, match=rf"has lost its lock \S+/{lost}/"):
        run_while(photos, interference)
    assert not (photos / "out/00000.bin").exists()
    photos.run()
    assert (photos / "out/00000.bin").read_text() == "xxxxx"
