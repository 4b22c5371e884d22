"""A web server on loopback that misbehaves as it is told, and a table of its addresses."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml

from embedding_assets.pipeline.loading import load_pipeline
from tests.kit.data import csv_text, jpeg, read_tars
from tests.kit.project import Project

TARS = {"tars": {"kind": "webdataset", "path": "shards"}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        web = self.server
        with web.lock:
            web.log.append((self.path, time.monotonic(), self.headers))
            web.open += 1
            web.most_open = max(web.most_open, web.open)
            script = web.pages.get(unquote(self.path), [{"status": 404}])
            page = script.pop(0) if len(script) > 1 else script[0]
        if "until" in page:
            page["until"].wait(30)
        web.closing.wait(page.get("delay", web.delay))
        with web.lock:
            web.open -= 1
        self.reply(**{k: v for k, v in page.items() if k not in ("until", "delay")})

    def do_HEAD(self):
        self.reply(404)

    def reply(self, status=200, body=b"", headers=(), length=None):
        """`length` is the one to announce, or False for none."""
        with suppress(OSError):
            self.send_response(status)
            for name, value in dict(headers).items() if isinstance(headers, dict) else headers:
                self.send_header(name, value)
            if length is not False:
                self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))
        self.close_connection |= length is not None

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler, host="127.0.0.1", port=0):
        super().__init__((host, port), handler)
        self.address = f"http://{host}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class Web(Server):
    def __init__(self, host="127.0.0.1", port=0):
        super().__init__(Handler, host, port)
        self.pages, self.log, self.delay = {}, [], 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.open = self.most_open = 0

    def __exit__(self, *_):
        self.closing.set()
        super().__exit__()

    def serve(self, path, *answers):
        """Each answer is given once, and the last from then on. Returns the address."""
        self.pages[path] = [{"body": a} if isinstance(a, bytes) else a for a in answers]
        return self.address + path

    def taken(self):
        """How often each path was asked for since the last call."""
        log, self.log = self.log, []
        return Counter(path for path, *_ in log)


def dead_address():
    """Of a loopback port on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


class Links(Project):
    """A table of addresses, into tars."""

    def __init__(self, root, web):
        super().__init__(root)
        self.web, self.rows = web, {}
        fields = {"images": {"image": "{url}"}, "texts": {"caption": "caption"}}
        self.configure(
            source={"kind": "table", "path": "links.csv", "key": "id", **fields},
            download={"allow_private": True, "backoff_seconds": 0.01},
            shard_size=3,
            exports=TARS,
        )

    def add(self, key, url, **columns):
        self.rows[key] = {"id": key, "url": url, "caption": f"photo {key}", **columns}
        self.save()

    def add_photos(self, *numbers, **columns):
        for n in numbers:
            self.add(str(n), self.web.serve(f"/{n}.jpg", jpeg(n)), **columns)

    def save(self):
        self.write("links.csv", csv_text(list(self.rows.values())))

    def options(self, **download):
        return self.configure(download=self.spec["download"] | download)

    def codes(self):
        return {key: reason.partition(":")[0] for key, (_, reason) in self.outcomes().items()}

    def images(self, folder="shards"):
        return {key: s.get("jpg") or s["png"] for key, s in read_tars(self / folder).items()}

    def packed(self):
        return b"".join(path.read_bytes() for path in (self / "store/images").glob("*.tar"))


def init_and_run(project, *arguments):
    """Each exported sample, from the source that `init` wrote. The default models are left out."""
    call = project.cli("init", *arguments, "--force")
    assert call.status == 0, call.err
    text = project.file.read_text().replace("allow_private: false", "allow_private: true")
    assert "siglip_image" in load_pipeline(project.file).spec.encoders
    written = {k: v for k, v in yaml.safe_load(text).items() if k in ("source", "download")}
    project.configure(**written, exports=TARS).run()
    return read_tars(project / "shards")
