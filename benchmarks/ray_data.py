"""Image vectors through Ray Data's `map_batches`."""

import io
import os
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import baselines


class _Embed:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(baselines.CORES)
        self.model, self.processor = baselines.load(name), baselines.image_processor(name)
        self.ready = time.time()

    @torch.inference_mode()
    def __call__(self, batch: dict) -> dict:
        images = [Image.open(io.BytesIO(data)).convert("RGB") for data in batch["bytes"]]
        vectors = self.model(**self.processor(images, return_tensors="pt")).pooler_output.numpy()
        return {
            "path": batch["path"],
            "vector": vectors,
            "ready": np.full(len(vectors), self.ready),
        }


def image_vectors(name: str, paths: list[Path], tar: Path) -> tuple[float, list[np.ndarray]]:
    """The seconds from when the actor had its model, so that start-up is left out."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    # One more CPU than there are cores, or the reading tasks could not run beside the actor.
    ray.init(
        "local",
        num_cpus=baselines.CORES + 1,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
    )
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        files = ray.data.read_binary_files(list(map(str, paths)), include_paths=True)
        pool = ray.data.ActorPoolStrategy(size=1)
        embedded = files.map_batches(
            _Embed,
            fn_constructor_args=[name],
            batch_size=baselines.BATCH,
            compute=pool,
            num_cpus=baselines.CORES,
        )
        rows = sorted(embedded.take_all(), key=lambda row: row["path"])
        vectors = baselines.write_tar(tar, ((Path(row["path"]), row["vector"]) for row in rows))
        return time.time() - rows[0]["ready"], vectors
    finally:
        ray.shutdown()
