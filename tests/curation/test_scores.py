"""`prompts` and `linear_head`, against plain transformers and torch calls."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.base import Encoder
from embedding_assets.pipeline.loading import parse_spec
from tests.encoders.test_hub import NEW, OLD, hub  # noqa: F401
from tests.kit import reference
from tests.kit.data import read_tars
from tests.kit.models import WIDTH
from tests.kit.project import computed
from tests.kit.watching import run_without_a_model

PROMPTS = ["a screenshot", "zzz 123"]


def scores(project, name):
    return project.data().table().set_index("key")[name].to_dict()


def kept(project):
    return {key for key, (status, _) in project.outcomes().items() if status == "kept"}


def image_vectors(photos, model):
    return {r["id"]: reference.image_vector(model, photos / "img" / r["file"]) for r in photos.rows}


def test_prompts_score_by_the_nearest_and_a_new_threshold_loads_no_model(
    photos, models, monkeypatch
):
    texts = [reference.text_vector(models.clip, prompt) for prompt in PROMPTS]
    cosines = {
        key: [reference.cosine(vector, text) for text in texts]
        for key, vector in image_vectors(photos, models.clip).items()
    }
    expected = {key: max(found) for key, found in cosines.items()}
    entry = {"kind": "prompts", "column": "clip_image/image", "prompts": PROMPTS}
    assert photos.configure(text_embeddings={}, filters=[entry]).run()["kept"] == 8
    assert scores(photos, "prompts") == pytest.approx(expected, abs=1e-5)

    monkeypatch.setattr(Encoder, "load", lambda *_: pytest.fail("A model was loaded."))
    entry["threshold"] = float(np.median(list(expected.values())))
    above = {key for key in expected if expected[key] > entry["threshold"]}
    assert set(computed(photos.configure().run()).values()) == {0}
    assert set(read_tars(photos / "shards")) == expected.keys() - above
    for key in above:
        assert photos.outcomes()[key][1] == f"prompts: like {PROMPTS[np.argmax(cosines[key])]!r}"
    entry["action"] = "keep"
    photos.configure().run()
    assert kept(photos) == above


def test_prompts_on_a_text_column_drop_single_candidates(photos):
    for row in photos.rows:
        row["title"] = "click here"
    photos.edit_caption("0004", "")
    photos.spec["source"]["texts"]["caption"] = ["title", "caption"]
    entry = {"column": "clip_text/caption", "prompts": "click here", "threshold": 0.9999}
    assert photos.configure(filters=[{"kind": "prompts", **entry}]).run()["kept"] == 7
    assert photos.outcomes()["0004"] == ("filtered", "prompts: like 'click here'")
    assert read_tars(photos / "shards")["0002"]["txt"] == b"photo number 2"


def test_the_filters_in_the_manual_are_valid():
    page = (Path(__file__).parents[2] / "docs/curation.md").read_text()
    spec = parse_spec(
        "name: a\nstore: b\nsource: {kind: folder, path: c}\n"
        "text_embeddings: {siglip_text: {model: d}}\n"
        "image_embeddings: {siglip_image: {model: d}, dino: {model: e}}\n"
        + page.split("```")[1].removeprefix("yaml"),
        "curation.md",
    )
    assert len({entry.kind for entry in spec.filters}) == len(spec.filters) == 9


def test_prompts_refuse_a_model_without_a_text_tower(photos):
    photos.configure(filters=[{"kind": "prompts", "column": "dino/image", "prompts": "a"}])
    with pytest.raises(PipelineError, match="dino/image cannot be compared with text"):
        photos.run()


def head(photos, **options):
    entry = {"kind": "linear_head", "column": "dino/image", "path": "head.safetensors", **options}
    images = {"dino": photos.spec["image_embeddings"]["dino"]}
    return photos.configure(text_embeddings={}, image_embeddings=images, filters=[entry])


def test_a_linear_head_matches_torch_and_follows_its_file(photos, models):
    vectors = image_vectors(photos, models.dino)
    inputs = torch.tensor(np.stack(list(vectors.values())))
    torch.manual_seed(0)
    layer = torch.nn.Linear(WIDTH, 1).requires_grad_(False)
    save_file(layer.state_dict(), photos / "head.safetensors", {"format": "pt"})
    expected = layer(inputs / inputs.norm(dim=1, keepdim=True)).sigmoid()[:, 0].tolist()
    middle = float(np.median(expected))
    above = {key for key, score in zip(vectors, expected, strict=True) if score > middle}
    options = {"normalize": True, "activation": "sigmoid", "threshold": middle}
    head(photos, **options).run()
    assert list(scores(photos, "linear_head").values()) == pytest.approx(expected, abs=1e-5)
    assert kept(photos) == above
    assert computed(head(photos, **options, keep="below").run()) == {"dino/image": 0}
    assert kept(photos) == vectors.keys() - above

    for dtype in (torch.bfloat16, torch.float16):
        weight = torch.randn(WIDTH).to(dtype)
        save_file({"w": weight}, photos / "head.safetensors")
        assert computed(head(photos).run()) == {"dino/image": 0}
        expected = (inputs @ weight.float()).tolist()
        assert list(scores(photos, "linear_head").values()) == pytest.approx(expected, abs=1e-3)


def test_a_file_that_is_not_plainly_a_head_is_refused_by_name(photos):
    file, row = head(photos) / "head.safetensors", torch.ones(1, WIDTH)
    with pytest.raises(PipelineError, match=r"there is no file .*head\.safetensors"):
        photos.run()
    torch.save({"weight": row}, file)
    with pytest.raises(PipelineError, match="is not a safetensors file"):
        photos.run()
    for tensors, message in (
        ({"weight": torch.ones(2, WIDTH)}, r"It holds: weight \(2, 32\)"),
        ({"0.weight": row, "1.weight": torch.ones(1, 1)}, r"0\.weight \(1, 32\), 1\.weight"),
        ({"a": row, "b": row.clone()}, r"a \(1, 32\), b \(1, 32\)"),
        ({"weight": torch.ones(1, 7)}, "takes 7 dimensions and dino/image has 32"),
        ({"weight": row * torch.nan}, "holds NaN"),
    ):
        save_file(tensors, file)
        with pytest.raises(PipelineError, match=message):
            photos.run()


def stack(widths, *between):
    """Linear layers, with the next of `between` after each but the last."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    modules = [module for pair in zip(layers, between, strict=False) for module in pair]
    return torch.nn.Sequential(*modules, layers[-1]).eval().requires_grad_(False)


def test_heads_of_several_layers_match_torch(photos, models):
    nn = torch.nn
    inputs = torch.tensor(np.stack(list(image_vectors(photos, models.dino).values())))
    unit = inputs / inputs.norm(dim=1, keepdim=True)
    head(photos).configure(filters=[]).run()

    def assert_scores(tensors, expected, **options):
        save_file(tensors, photos / "head.safetensors")
        run_without_a_model(head(photos, **options))
        found = list(scores(photos, "linear_head").values())
        assert found == pytest.approx(expected[:, 0].tolist(), abs=expected.std().item() / 100)

    # Its layers are `layers.0` to `layers.12`, which only their numbers put in order.
    aesthetic = stack([WIDTH, 64, *[16] * 5, 1], *[nn.Dropout()] * 6)
    tensors = {f"layers.{name}": tensor for name, tensor in aesthetic.state_dict().items()}
    assert_scores(tensors, aesthetic(unit), normalize=True, hidden_activation="none")

    safety, mean, variance = stack([WIDTH, 8, 64, 16, 1], *[nn.ReLU()] * 3), unit[0], unit.var(0)
    tensors = safety.state_dict() | {"norm.mean": mean.clone(), "norm.variance": variance}
    expected = safety((unit - mean) / variance.sqrt()).sigmoid()
    options = {"normalize": True, "activation": "sigmoid", "hidden_activation": "relu"}
    assert_scores(tensors, expected, **options)

    mixed = stack([WIDTH, 24, 12, 6, 1], nn.GELU(), nn.SiLU(), nn.Tanh())
    names = {"0": "project", "2": "hidden", "4": "narrow", "6": "classifier"}
    tensors = {names[name[0]] + name[1:]: tensor for name, tensor in mixed.state_dict().items()}
    assert_scores(tensors, mixed(inputs), hidden_activation=["gelu", "silu", "tanh"])
    with pytest.raises(PipelineError, match=r"has 4 layers .* Set `hidden_activation`"):
        head(photos).run()
    with pytest.raises(PipelineError, match=r"3 hidden layer\(s\), and .* lists 2"):
        head(photos, hidden_activation=["relu", "relu"]).run()

    square = {f"{name}.weight": torch.eye(WIDTH) for name in ("input", "hidden")}
    last = {"out.weight": torch.ones(1, WIDTH)}
    for tensors in (square | last, {**safety.state_dict(), **nn.LayerNorm(8).state_dict()}):
        save_file(tensors, photos / "head.safetensors")
        with pytest.raises(PipelineError, match="is not a chain of linear layers"):
            head(photos, hidden_activation="relu").run()


def test_a_head_from_the_hub_stays_at_its_first_commit(photos, models, hub):  # noqa: F811
    inputs = torch.tensor(np.stack(list(image_vectors(photos, models.dino).values())))
    heads = {OLD: stack([WIDTH, 8, 1], torch.nn.ReLU()), NEW: stack([WIDTH, 4, 1], torch.nn.ReLU())}
    for commit, layers in heads.items():
        save_file(layers.state_dict(), hub.commits / commit / "head.safetensors")

    def assert_scores_of(commit, **options):
        head(photos, model="org/head", hidden_activation="relu", **options).run()
        expected = heads[commit](inputs)[:, 0].tolist()
        assert list(scores(photos, "linear_head").values()) == pytest.approx(expected, abs=1e-4)

    assert_scores_of(OLD)
    hub.main = NEW
    assert_scores_of(OLD, threshold=-9)
    assert hub.questions == 1
    assert_scores_of(NEW, revision="v2")
    assert f'filters.linear_head.commit: "{OLD}" -> "{NEW}"' in photos.cli("diff", photos.file).out
    hub.set_offline(True)
    assert_scores_of(OLD)
    with pytest.raises(PipelineError, match=r"Did you mean 'head\.safetensors'"):
        head(photos, model="org/head", path="haed.safetensors").run()
