"""Downloads and Parquet images, with the source and the store in a real S3 server."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.kit.data import jpeg
from tests.published.web import Web

pytestmark = pytest.mark.services


def test_packs_in_a_bucket_are_read_retried_and_collected(bucket):
    photos = bucket(count=1)

    def publish(cells):
        pq.write_table(
            pa.table({"id": list(cells), "image": list(cells.values())}), f := io.BytesIO()
        )
        photos.write("rows.parquet", f.getvalue())

    photos.point_at(photos.prefix, "rows.parquet")
    source = photos.spec["source"] | {"images": {"image": "{image}"}, "texts": {}}
    encoders = {"dino": photos.spec["image_embeddings"]["dino"]}
    download = {"allow_private": True, "tries": 1}
    photos.configure(source=source, download=download, image_embeddings=encoders)
    photos.configure(text_embeddings={}, filters=[])
    with Web() as web:
        urls = [web.serve("/0", jpeg(0)), web.serve("/1", {"status": 503}, jpeg(1))]
        urls.append(web.serve("/2", jpeg(2)))
        cells = {str(n): {"bytes": None, "path": url} for n, url in enumerate(urls)}
        publish(cells := cells | {"3": {"bytes": jpeg(3), "path": None}})
        assert photos.run()["kept"] == 3
        del cells["2"]
        publish(cells)
        assert photos.rerun() == [1]
        assert web.taken() == {"/0": 1, "/1": 2, "/2": 1}
    assert "from 1 file" in photos.cli("gc", "pipeline.yaml").out
    assert all(jpeg(2) not in photos.s3.cat(pack) for pack in photos.below("store/images"))
    assert photos.cli("verify", "pipeline.yaml").status == 0
    photos.spec["exports"]["filtered_shards"]["scores"] = True
    assert photos.configure().rerun() == [0]
    assert {key: s["jpg"] for key, s in photos.exported().items()} == {
        str(n): jpeg(n) for n in (0, 1, 3)
    }
