"""SeaweedFS as an S3 server, and a relay in front of it that counts and breaks requests."""

import contextlib
import json
import re
import shutil
import socket
import socketserver
import threading

from tests.kit.dagster import free_port, started, wait_for

KEY, SECRET = "TESTKEYID4711", "test-secret-0815"


class Weed:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self._running = contextlib.ExitStack()
        names = ("master", "volume", "filer")
        ports = {f"{name}.port{kind}": free_port() for name in names for kind in ("", ".grpc")}
        ports |= {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        assert shutil.which("weed"), "Install SeaweedFS, and put `weed` on PATH."
        self._command = [
            *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=400"),
            f"-s3.config={folder / 'users.json'}",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def client(self):
        import s3fs

        address = f"http://127.0.0.1:{self.port}"
        return s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=address, use_listings_cache=False
        )

    def _takes_writes(self):
        with contextlib.suppress(Exception):
            socket.create_connection(("127.0.0.1", self.port)).close()
            self.client().makedirs("probe", exist_ok=True)
            self.client().pipe("probe/file", b"x" * 5000)
            return True

    def start(self):
        self._running.enter_context(
            started(self._command, self.folder / "weed.log", cwd=self.folder)
        )
        wait_for(self._takes_writes, "SeaweedFS")

    def kill(self):
        self._running.close()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.sizes, self.fetched = port, [], []
        self.intercept = lambda head: None
        """Gets each request's head, in lower case. It may give an answer to send in its place."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.sizes.clear()
        self.fetched.clear()


def refusal(status, code):
    """An S3 error whose free text quotes the key, as AWS's can."""
    body = f"<Error><Code>{code}</Code><Message>Not for {KEY}.</Message></Error>"
    head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target)) as far,
        ):
            for end in (far, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._requests, args=[far], daemon=True).start()
            while data := far.recv(1 << 16):
                self.server.sizes.append(len(data))
                self.request.sendall(data)

    def _requests(self, far):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                if re.match(rb"[A-Z]+ /\S* HTTP/1.1\r\n", data) and self._answered(data):
                    break
                self.server.fetched += [
                    name.decode() for name in re.findall(rb"^GET (/[^ ?]+) ", data)
                ]
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def _answered(self, data):
        head, _, body = data.partition(b"\r\n\r\n")
        head = head.decode().lower()
        if (answer := self.server.intercept(head)) is None:
            return False
        if "expect: 100-continue" in head:
            self.request.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        left = sum(map(int, re.findall(r"\ncontent-length: (\d+)", head))) - len(body)
        while left > 0 and (data := self.request.recv(1 << 16)):
            left -= len(data)
        if head.startswith("head "):
            answer = b"".join(answer.partition(b"\r\n\r\n")[:2])
        self.request.sendall(answer)
        return True
