"""The fixture's weights, which are not committed. They have the same bytes on any machine.

Each `<name>.shapes.json` stands for `<name>.safetensors`. The values come from NumPy's frozen
`RandomState`, and the file is laid out here, so no library's release can change a byte.
"""

import json
import shutil
import zlib

import numpy as np

HUB_NAME, HUB_COMMIT = "example/tiny-bert", "0123456789abcdef0123456789abcdef01234567"


def safetensors_bytes(shapes):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, shape in sorted(shapes.items()):
        values = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 65, shape) / 256
        if "norm" in name.lower() and name.endswith("weight"):
            values += 1
        block = np.asarray(values, "<f4").tobytes()
        offsets = [len(data), len(data) + len(block)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += block
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def add_weights(folder):
    """Turn a copy of the fixture into what its pipelines ran on. Returns a hub cache's folder."""
    for file in list(folder.rglob("*.shapes.json")):
        weights = file.with_name(file.name.replace(".shapes.json", ".safetensors"))
        weights.write_bytes(safetensors_bytes(json.loads(file.read_text())))
        file.unlink()
    repository = folder / "hub" / f"models--{HUB_NAME.replace('/', '--')}"
    shutil.copytree(folder / "models/bert", repository / "snapshots" / HUB_COMMIT)
    (absent := repository / ".no_exist" / HUB_COMMIT).mkdir(parents=True)
    (absent / "modules.json").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(HUB_COMMIT)
    return folder / "hub"
