"""A test project that lives in an S3 bucket."""

import json
import shutil
import uuid

from tests.kit.data import read_tars
from tests.kit.project import Photos, computed


class Bucket(Photos):
    """The usual photos, with only the pipeline file on the local disk."""

    def __init__(self, root, models, weed, **sizes):
        self.s3, self.prefix = weed.client(), f"b{uuid.uuid4().hex[:8]}/data"
        self.s3.mkdir(self.prefix.partition("/")[0])
        super().__init__(root, models, **sizes)
        self.point_at(self.prefix)

    def point_at(self, prefix, source="photos.csv"):
        self.prefix = prefix
        self.spec["source"]["path"] = f"s3://{prefix}/{source}"
        self.spec["exports"]["filtered_shards"]["path"] = f"s3://{prefix}/shards"
        return self.configure(store=f"s3://{prefix}/store")

    def write(self, path, content):
        if path == "pipeline.yaml":
            return super().write(path, content)
        return self.s3.pipe(
            f"{self.prefix}/{path}", content.encode() if isinstance(content, str) else content
        )

    def below(self, folder):
        """The objects. SeaweedFS also lists the folders that were left empty."""
        found = self.s3.find(f"{self.prefix}/{folder}".rstrip("/"), detail=True)
        return [name for name, info in found.items() if info["size"]]

    def move(self, folder, target):
        for name in self.below(folder):
            self.s3.cp_file(name, target + name.removeprefix(f"{self.prefix}/{folder}"))
            self.s3.rm_file(name)

    def tars(self):
        found = self.s3.find(f"{self.prefix}/shards", detail=True)
        return {
            name.rpartition("/")[2]: (i["ETag"], i["LastModified"])
            for name, i in found.items()
            if ".tar" in name
        }

    def exported(self):
        shutil.rmtree(self / "copy", ignore_errors=True)
        self.s3.get(f"{self.prefix}/shards/", f"{self / 'copy'}/", recursive=True)
        samples = read_tars(self / "copy")
        assert sum(json.loads((self / "copy/sizes.json").read_text()).values()) == len(samples)
        return samples

    def rerun(self):
        planned, ran = computed(self.plan()), computed(self.run())
        assert planned == ran
        return list(ran.values())
