"""As much of the Hugging Face hub as its client needs to read one dataset."""

import hashlib
import json
import re
from urllib.parse import unquote

import huggingface_hub

from tests.published.web import Handler, Server

_ROUTE = re.compile(r"(?:/api)?/datasets/org/pets(?:/(revision|tree|resolve)/([^/]+))?/?(.*)")


def _id(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(Handler):
    def do_GET(self):
        hub, found = self.server, _ROUTE.fullmatch(unquote(self.path.partition("?")[0]))
        commit = found and (list(hub.commits)[-1] if found[2] in (None, "main") else found[2])
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404)
        if found[1] == "resolve":
            hub.downloads += [found[3]] * (self.command == "GET")
            data = files[found[3]]
            return self.reply(200, data, {"ETag": _id(data), "X-Repo-Commit": commit})
        tree = [
            {"type": "file", "path": n, "size": len(d), "oid": _id(d)} for n, d in files.items()
        ]
        tree.append({"type": "directory", "path": "data", "oid": _id(b"")})
        answer = tree if found[1] == "tree" else {"id": "org/pets", "sha": commit}
        return self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_GET


class DatasetHub(Server):
    def __init__(self, cache, patch):
        super().__init__(_Handler)
        self.commits, self.downloads = {}, []
        for name, value in {
            "ENDPOINT": self.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.address
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            patch.setattr(huggingface_hub.constants, name, value)

    def commit(self, files):
        self.commits[commit := _id(repr(files).encode())] = files
        return commit
