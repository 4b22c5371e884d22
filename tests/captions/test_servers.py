"""Captions of downloaded images, and from a server, by the example in docs/plugins.md."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from embedding_assets.core.errors import EmbeddingAssetsError
from tests.captions.album import SIZES, TEXTS, texts
from tests.kit.data import csv_text
from tests.kit.project import computed
from tests.published.web import Handler, Server, Web

PAGE = Path(__file__).parents[2] / "docs/plugins.md"


class Chat(Handler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        picture, prompt = asked["messages"][0]["content"]
        data = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
        text = f"{asked['model']} {prompt['text']} {Image.open(io.BytesIO(data)).width}"
        answer = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
        self.reply(503 if self.server.is_down else 200, length=len(answer))
        self.wfile.write(answer)


def test_the_documented_captioner_asks_a_server_and_blames_no_sample_for_it(album, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    example = re.search(r"# my_captioner.py\n(.*?)```", PAGE.read_text(), re.DOTALL)
    album.write("my_captioner.py", example[1])
    with Server(Chat) as server:
        auto = {"kind": "my_captioner:Served", "model": "m", "url": server.address}
        album.configure(generated_texts={"auto": auto | {"prompt": "{key}"}})
        server.is_down = True
        with pytest.raises(EmbeddingAssetsError, match="503"):
            album.run()
        server.is_down = False
        assert album.run()["kept"] == 5
    assert texts(album) == {key: f"m {key}.jpg {width}" for key, (width, _) in SIZES.items()}


def test_only_the_gates_that_read_no_generated_text_spare_downloads(album):
    with Web() as web:
        urls = {k: web.serve(f"/{k}", (album / f"images/{k}.jpg").read_bytes()) for k in "abc"}
        album.write("rows.csv", csv_text([{"id": k, "url": u, "alt": ""} for k, u in urls.items()]))
        fields = {"images": {"image": "{url}"}, "texts": {"caption": "alt"}}
        album.configure(
            source={"kind": "table", "path": "rows.csv", "key": "id", **fields},
            download={"allow_private": True},
            filters=[
                {"kind": "text_length", "field": "auto", "min": 9},
                {"kind": "where", "column": "id", "not_equals": "b"},
            ],
        )
        assert computed(album.plan()) == {"auto/image": 2, "bytes/auto": 2}
        assert computed(album.run()) == {"auto/image": 2, "bytes/auto": 1}
        assert web.taken() == {"/a": 1, "/c": 1}
    assert texts(album) == {"a": TEXTS["a"], "b": "", "c": TEXTS["c"]}
    reasons = [reason.partition(":")[0] for _, reason in album.outcomes().values()]
    assert reasons == ["text_length", "where", ""]
