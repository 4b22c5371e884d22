"""gs://, az:// and public s3:// sources, through the real clients, from servers of our own."""

import hashlib
import json
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

from tests.kit.data import jpeg, read_tars, tar_bytes
from tests.published.web import Handler, Server, init_and_run

_DATE = "Fri, 25 Dec 2026 10:00:00 GMT"


def _mark(data):
    return str(int(hashlib.sha1(data).hexdigest()[:12], 16))


class _Bucket(Handler):
    """A public bucket named `open`. Any other is refused."""

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.server.was_signed |= "Authorization" in self.headers
        _, found, rest = unquote(url.path).partition("/open")
        if not found:
            return self.reply(403)
        key = self.key(rest)
        if not key:
            return self.listing({k: v for k, v in files.items() if k.startswith(self.prefix)})
        return self.object(key, files[key]) if key in files else self.reply(404)

    do_HEAD = do_GET

    @property
    def prefix(self):
        return self.query.get("prefix", "")

    def key(self, rest):
        return rest.lstrip("/")

    def object(self, key, data):
        headers = {
            "ETag": f'"{_mark(data)}"',
            "Last-Modified": _DATE,
            "x-ms-blob-type": "BlockBlob",
        }
        if ranged := "x-ms-range" in self.headers:
            headers["Content-Range"] = f"bytes 0-{len(data) - 1}/{len(data)}"
        self.reply(206 if ranged else 200, data, headers)

    def xml(self, text):
        self.reply(200, text.encode(), {"Content-Type": "application/xml"})


class _Google(_Bucket):
    def key(self, rest):
        return rest.removeprefix("/o").lstrip("/")

    def described(self, key, data):
        return {"kind": "storage#object", "name": key, "size": len(data), "generation": _mark(data)}

    def listing(self, files):
        items = [self.described(*entry) for entry in files.items()]
        self.reply(200, json.dumps({"kind": "storage#objects", "items": items}).encode())

    def object(self, key, data):
        wants_bytes = self.query.get("alt") == "media"
        self.reply(200, data if wants_bytes else json.dumps(self.described(key, data)).encode())


class _Azure(_Bucket):
    def listing(self, files):
        blobs = "".join(
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{_mark(data)}</Etag>"
            f"<Content-Length>{len(data)}</Content-Length><BlobType>BlockBlob</BlobType>"
            f"<Last-Modified>{_DATE}</Last-Modified></Properties></Blob>"
            for key, data in files.items()
        )
        self.xml(
            f'<EnumerationResults ContainerName="open"><Blobs>{blobs}</Blobs></EnumerationResults>'
        )


class _Amazon(_Bucket):
    def listing(self, files):
        contents = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
            f"<ETag>{_mark(data)}</ETag></Contents>"
            for key, data in files.items()
        )
        self.xml(
            f"<ListBucketResult><KeyCount>{len(files)}</KeyCount>{contents}</ListBucketResult>"
        )


KINDS = {"gs": ("gcsfs", _Google), "az": ("adlfs", _Azure), "s3": ("s3fs", _Amazon)}


@pytest.fixture(params=KINDS)
def bucket(request, monkeypatch, tmp_path):
    library, handler = KINDS[request.param]
    pytest.importorskip(library)
    with Server(handler) as server:
        server.files, server.was_signed, server.scheme = {}, False, request.param
        for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "GOOGLE_APPLICATION_CREDENTIALS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "HOME": str(tmp_path),
            "STORAGE_EMULATOR_HOST": server.address,
            "AZURE_STORAGE_CONNECTION_STRING": f"BlobEndpoint={server.address}/account",
            "AWS_ENDPOINT_URL": server.address,
        }.items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_public_bucket_is_read_with_no_credentials(project, bucket):
    bucket.files = {"tars/0.tar": tar_bytes({"a.jpg": jpeg(0), "a.txt": "a cat"}), "tars.txt": b"x"}
    (sample,) = init_and_run(project, f"{bucket.scheme}://open/tars").values()
    assert (sample["jpg"], sample["txt"]) == (jpeg(0), b"a cat")
    assert project.plan()["stale_shards"] == []
    bucket.files["tars/0.tar"] = tar_bytes({"a.jpg": jpeg(1), "a.txt": "a dog"})
    project.run()
    assert read_tars(project / "shards")["a"]["jpg"] == jpeg(1)

    bucket.files |= {"t/rows.csv": b"file,caption\nimg/b.jpg,a bird\n", "t/img/b.jpg": jpeg(2)}
    (sample,) = init_and_run(project, f"{bucket.scheme}://open/t/rows.csv").values()
    assert (sample["jpg"], sample["txt"]) == (jpeg(2), b"a bird")
    assert not bucket.was_signed


def test_a_refusal_is_no_empty_dataset(project, bucket):
    source = {"kind": "folder", "path": f"{bucket.scheme}://closed/photos"}
    call = project.configure(source=source).cli("plan", "pipeline.yaml")
    assert call.status == 1
    assert "Check the path" in call.err


def test_only_a_source_may_be_in_such_a_bucket(links):
    call = links.configure(store="gs://open/store").cli("plan", "pipeline.yaml")
    assert "gs:// cannot be used here" in call.err
