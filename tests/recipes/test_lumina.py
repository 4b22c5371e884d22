"""lumina: the text and latent caches of kohya-ss/sd-scripts, beside each image."""

import zipfile

import numpy as np
import pytest
import yaml
from PIL import Image

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.plain import assert_close, posterior
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture
from tests.kit.project import computed
from tests.recipes.start import changed, run, stamps, start

cv2 = pytest.importorskip("cv2")
pytest.importorskip("diffusers")

SYSTEM = "You draw what you are told. <Prompt Start> "
CAPTIONS = {
    "10_red car/wide": "A wide road",
    "10_red car/bare": "red car",
    "tall": "far more than 256 tokens " * 60 + "end",
    "blank": "",
}
TEXT_CACHES = {f"{stem}_lumina_te.npz" for stem in CAPTIONS}
# For a resolution of 128 and a step of 16, worked out by hand: bucket, resized, crop_ltrb.
GEOMETRY = {
    "10_red car/wide.jpg": ((160, 96), (171, 96), (0, 3, 160, 93)),
    "10_red car/bare.png": ((128, 128), (128, 128), (0, 0, 128, 128)),
    "tall.jpg": ((96, 160), (107, 160), (0, 8, 96, 152)),
    "blank.jpg": ((144, 112), (149, 112), (0, 2, 144, 110)),
}
WIDE = "10_red car/wide_0320x0180_lumina.npz"


@pytest.fixture
def folders(models):
    return {"gemma": models.made_by(tiny.gemma), "vae": models.made_by(tiny.lumina)}


@pytest.fixture
def lumina(project, folders):
    clear = picture(1, (200, 200))
    clear.putalpha(picture(9, (200, 200)).convert("L"))
    project.write("images/10_red car/wide.jpg", jpeg(0, (320, 180)))
    project.write("images/10_red car/wide.txt", "  A wide road \r\nA second line\n")
    project.write("images/10_red car/bare.png", encoded(clear, "PNG"))
    project.write("images/tall.jpg", jpeg(2, (40, 60)))
    project.write("images/tall.caption", CAPTIONS["tall"])
    project.write("images/blank.jpg", jpeg(3, (400, 300)))
    start(project, "lumina", "images", **folders)
    return with_vae(project, buckets={"resolution": 128, "min": 64, "max": 256, "step": 16})


def with_vae(project, **options):
    project.spec["image_embeddings"]["vae"] |= options
    return project.configure()


def with_export(project, **options):
    project.spec["exports"]["kohya_cache"] |= options
    return project.configure()


def caches(project):
    return stamps(project / "images", "*.npz")


def load(project, name):
    with zipfile.ZipFile(project / "images" / name) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
    with np.load(project / "images" / name) as file:
        return dict(file)


def text_caches(model, texts):
    inputs = reference.tokenizer(model)(
        texts,
        padding="max_length",
        padding_side="right",
        truncation=True,
        max_length=256,
        return_tensors="pt",
    )
    states = reference.model(model)(**inputs, output_hidden_states=True).hidden_states[-2]
    arrays = {"hidden_state": states * inputs.attention_mask[..., None], **inputs}
    return [{n: array[row].numpy() for n, array in arrays.items()} for row in range(len(texts))]


def check_texts(project, model, captions, prefix=""):
    expected = text_caches(model, [prefix + caption for caption in captions.values()])
    for stem, arrays in zip(captions, expected, strict=True):
        cache = load(project, f"{stem}_lumina_te.npz")
        assert set(cache) == {"hidden_state", "attention_mask", "input_ids"}
        assert_close(cache["hidden_state"], arrays["hidden_state"])
        assert not cache["hidden_state"][cache["attention_mask"] == 0].any()
        for name in ("attention_mask", "input_ids"):
            np.testing.assert_array_equal(cache[name], arrays[name], strict=True)


def in_bucket(image, bucket, resized):
    if resized[0] > image.width or resized[1] > image.height:
        pixels = np.asarray(image.resize(resized, Image.Resampling.LANCZOS))
    else:
        pixels = cv2.resize(np.asarray(image), resized, interpolation=cv2.INTER_AREA)
    left, top = (resized[0] - bucket[0]) // 2, (resized[1] - bucket[1]) // 2
    return pixels[top : top + bucket[1], left : left + bucket[0]]


def scaled(latents):
    return 0.3611 * (latents - 0.1159)


def test_each_image_gets_the_two_caches_that_the_trainer_reads(lumina, folders):
    assert run(with_export(lumina, sample=False))["kept"] == 4

    check_texts(lumina, folders["gemma"], CAPTIONS)
    names = set(TEXT_CACHES)
    for path, (bucket, resized, ltrb) in GEOMETRY.items():
        image = Image.open(lumina / "images" / path).convert("RGB")
        names.add(name := f"{path[:-4]}_{image.width:04d}x{image.height:04d}_lumina.npz")
        mean, _ = posterior(folders["vae"], in_bucket(image, bucket, resized))
        expected = {
            "latents": scaled(mean),
            "original_size": np.array(image.size, np.int64),
            "crop_ltrb": np.array(ltrb, np.float64),
        }
        cache, ending = load(lumina, name), f"_{bucket[1] // 8}x{bucket[0] // 8}"
        assert set(cache) == {array + ending for array in expected}
        for array, values in expected.items():
            assert_close(cache[array + ending], values)
    assert set(caches(lumina)) == names


def test_without_upscaling_a_small_image_is_only_cropped(project, folders):
    project.write("images/a.jpg", jpeg(0, (640, 480)))
    start(project, "lumina", "images", **folders)
    buckets = project.spec["image_embeddings"]["vae"]["buckets"]
    assert buckets == {"resolution": 1024, "min": 256, "max": 1024, "step": 64, "upscale": True}
    buckets["upscale"] = False
    with_export(project, sample=False).run()

    cache = load(project, "a_0640x0480_lumina.npz")
    pixels = np.asarray(Image.open(project / "images/a.jpg"))[16:464]
    assert_close(cache["latents_56x80"], scaled(posterior(folders["vae"], pixels)[0]))
    assert cache["crop_ltrb_56x80"] == pytest.approx([21, 0, 618.333, 448], abs=1e-3)


def test_sampled_latents_are_the_mean_plus_unit_noise_that_follows_the_image(lumina, folders):
    lumina.write("images/copy.jpg", jpeg(0, (320, 180)))
    lumina.write("images/other.jpg", jpeg(7, (320, 180)))
    lumina.run()

    def noise(stem):
        image = Image.open(lumina / f"images/{stem}.jpg")
        mean, std = posterior(folders["vae"], in_bucket(image, (160, 96), (171, 96)))
        latents = load(lumina, f"{stem}_0320x0180_lumina.npz")["latents_12x20"]
        assert latents.dtype == np.float32
        return ((latents - scaled(mean)) / 0.3611 / std).ravel()

    first = noise("10_red car/wide")
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.06)
    np.testing.assert_allclose(noise("copy"), first, atol=1e-4)
    assert abs(np.corrcoef(noise("other"), first)[0, 1]) < 0.06


def test_flip_encodes_the_mirrored_pixels_and_alpha_mask_keeps_the_transparency(lumina, folders):
    with_export(with_vae(lumina, flip=True, alpha_mask=True), sample=False).run()

    pixels = in_bucket(Image.open(lumina / "images/10_red car/bare.png"), (128, 128), (128, 128))
    cache = load(lumina, "10_red car/bare_0200x0200_lumina.npz")
    for name, view in (("latents", pixels[..., :3]), ("latents_flipped", pixels[:, ::-1, :3])):
        assert_close(cache[f"{name}_16x16"], scaled(posterior(folders["vae"], view)[0]))
    assert_close(cache["alpha_mask_16x16"], pixels[..., 3].astype(np.float32) / 255)
    assert_close(load(lumina, WIDE)["alpha_mask_12x20"], np.ones((96, 160), np.float32))

    with_vae(lumina, flip=False, alpha_mask=False).run()
    assert set(load(lumina, WIDE)) == {"latents_12x20", "original_size_12x20", "crop_ltrb_12x20"}


def test_a_caption_or_the_system_prompt_rewrites_text_caches_and_no_latents(lumina, folders):
    lumina.run()
    before = caches(lumina)
    lumina.write("images/tall.caption", "A tower")
    assert computed(lumina.run()) == {"gemma/caption": 1, "vae/image": 0}
    assert changed(before, caches(lumina)) == {"tall_lumina_te.npz"}
    check_texts(lumina, folders["gemma"], CAPTIONS | {"tall": "A tower"})

    lumina.spec["text_embeddings"]["gemma"]["prefix"] = SYSTEM
    assert computed(lumina.configure().run()) == {"gemma/caption": 4, "vae/image": 0}
    assert changed(before, caches(lumina)) == TEXT_CACHES
    check_texts(lumina, folders["gemma"], CAPTIONS | {"tall": "A tower"}, SYSTEM)


def test_a_replaced_image_rewrites_its_latents_and_its_old_cache_goes(lumina, folders):
    with_export(lumina, sample=False).run()
    before = caches(lumina)
    path = lumina.write("images/10_red car/wide.jpg", jpeg(8, (128, 128)))

    assert computed(lumina.run()) == {"gemma/caption": 0, "vae/image": 1}
    new = "10_red car/wide_0128x0128_lumina.npz"
    assert changed(before, caches(lumina)) == {WIDE, new}
    assert WIDE not in caches(lumina)
    mean, _ = posterior(folders["vae"], np.asarray(Image.open(path)))
    assert_close(load(lumina, new)["latents_16x16"], scaled(mean))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("?")])
def test_a_sample_that_goes_or_fails_loses_both_caches(lumina, damage):
    lumina.run()
    before = set(caches(lumina))
    damage(lumina / "images/10_red car/wide.jpg")
    lumina.run()
    assert set(caches(lumina)) == before - {WIDE, "10_red car/wide_lumina_te.npz"}


@pytest.mark.parametrize(
    "change",
    [
        lambda project: project.write("images/10_red car/wide.jpg", jpeg(8, (320, 180))),
        lambda project: with_vae(project, transform={"exif": "apply"}),
    ],
)
def test_other_resolutions_stay_while_the_image_is_read_the_same(lumina, change):
    lumina.run()
    first = load(lumina, WIDE)
    with_vae(lumina, buckets={"resolution": 64, "min": 32, "max": 128, "step": 16}).run()
    both = load(lumina, WIDE)
    smaller = {"latents_6x10", "original_size_6x10", "crop_ltrb_6x10"}
    assert set(both) == {*first, *smaller}
    np.testing.assert_array_equal(both["latents_12x20"], first["latents_12x20"])

    change(lumina)
    lumina.run()
    assert set(load(lumina, WIDE)) == smaller


@pytest.mark.parametrize(
    "name", [WIDE, "10_red car/wide_0999x0999_lumina.npz", "tall_lumina_te.npz"]
)
def test_the_trainers_own_caches_are_replaced_only_when_asked(lumina, name):
    np.savez(lumina / "images" / name, latents_2x2=np.zeros(4))
    before = caches(lumina)
    with pytest.raises(PipelineError, match=f"{name}.*existing: replace"):
        lumina.run()
    assert caches(lumina) == before

    with_export(lumina, existing="replace").run()
    assert len(caches(lumina)) == 8
    assert not any("latents_2x2" in load(lumina, cache) for cache in caches(lumina))


def test_two_images_that_share_a_stem_are_named(lumina):
    lumina.write("images/tall.png", encoded(picture(5), "PNG"))
    with pytest.raises(PipelineError, match=r"tall\.jpg.*tall\.png"):
        lumina.run()


def test_a_name_that_the_trainer_would_match_by_prefix_is_warned_of(lumina):
    assert lumina.run()["warnings"] == []
    lumina.write("images/tall_1.jpg", jpeg(5))
    (warning,) = lumina.run()["warnings"]
    assert "tall_1.jpg can be given the size of tall.jpg" in warning


def test_load_encoder_gives_the_stored_arrays_and_a_bare_negative_prompt(lumina, folders):
    lumina.spec["text_embeddings"]["gemma"]["prefix"] = SYSTEM
    lumina.configure().run()
    data, before = lumina.data(), stamps(lumina.root)
    encoder = load_encoder(lumina.file, "gemma")

    arrays = encoder.encode("A wide road")
    assert list(arrays) == ["hidden_state", "input_ids", "attention_mask"]
    for name, array in arrays.items():
        assert_close(array[0], data.get("10_red car/wide.jpg", "gemma/caption", array=name), 1e-6)
    negative = encoder.encode(["blurry", ""], prefix="")
    for row, expected in enumerate(text_caches(folders["gemma"], ["blurry", ""])):
        for name, array in expected.items():
            assert_close(negative[name][row], array[: len("blurry") + 2])
    latents = load_encoder(lumina.file, "vae").encode(lumina / "images/tall.jpg")
    for name in ("mean", "std"):
        assert_close(latents[name][0], data.get("tall.jpg", "vae/image", array=name), 1e-5)
    assert stamps(lumina.root) == before


@pytest.mark.slow
def test_a_real_decoder_gives_the_same_text_caches(lumina):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lumina.spec["text_embeddings"]["gemma"] |= {"model": model, "prefix": SYSTEM}
    lumina.configure(compute={"device": "cpu", "batch_size": 1}).run()  # So nothing is padded.
    check_texts(lumina, model, CAPTIONS, SYSTEM)


def test_only_the_captions_that_the_trainer_reads_are_encoded(lumina, folders):
    for name in ("10_red car/bare.png.txt", "10_red car/wide.jpg.txt", "Blank.txt", "blank.TXT"):
        lumina.write(f"images/{name}", "not for the trainer")
    lumina.write("images/blank.json", '{"caption": "nor this"}')
    lumina.write("images/metadata.csv", "file_name,text\n10_red car/bare.png,nor this\n")
    [warning] = lumina.run()["warnings"]
    check_texts(lumina, folders["gemma"], CAPTIONS)
    assert warning.startswith("4 caption file(s) have no image")


@pytest.mark.parametrize("extension", [".txt", ".caption"])
def test_init_prints_the_trainers_flags_for_what_it_wrote(project, extension):
    project.write("images/a.jpg", jpeg(0))
    project.write(f"images/a{extension}", "a caption")
    printed = project.cli("init", "images", "--recipe", "lumina").out
    buckets = yaml.safe_load(project.file.read_text())["image_embeddings"]["vae"]["buckets"]
    [flags] = [line for line in printed.splitlines() if line.startswith("trainer flags: ")]
    assert flags.endswith(
        "--resolution {resolution} --enable_bucket --min_bucket_reso {min} --max_bucket_reso {max} "
        "--bucket_reso_steps {step} --caption_extension {0}".format(extension, **buckets)
    )


def test_equal_min_and_max_give_the_one_size_of_training_without_buckets(lumina):
    with_vae(lumina, buckets={"resolution": 128, "min": 128, "max": 128, "step": 16}).run()
    latents = set(caches(lumina)) - TEXT_CACHES
    assert [load(lumina, name)["latents_16x16"].shape[1:] for name in latents] == [(16, 16)] * 4
