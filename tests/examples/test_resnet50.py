import re
import shutil
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
import skimage.data
import torch
from gradloom_examples.resnet50 import photos
from gradloom_examples.resnet50.classify import main
from gradloom_examples.resnet50.weights import open_weights
from PIL import Image
from safetensors.torch import load_file
from support.example_commands import output, refusal
from torch.nn import functional

PHOTOS = Path(skimage.data.__file__).parent
BLOCKS = [(64, 3), (128, 4), (256, 6), (512, 3)]
STATISTICS = ("running_mean", "running_var", "weight", "bias")


def reference_logits(x, layer, head, is_arm):
    """`layer(block, unit, conv)` gives a filter and its norm's four vectors. Block 0 is the stem, conv 0 a shortcut."""

    def convolve(x, place, stride=1):
        weight, *norm = layer(*place)
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return functional.batch_norm(x, *norm, eps=1.001e-5 if is_arm else 1e-5)

    x = convolve(torch.tensor(x), (0, 0, 1), 2).relu()
    x = functional.max_pool2d(functional.pad(x, (0, 1, 0, 1) if is_arm else (1, 1, 1, 1), value=-np.inf), 3, 2)
    for block, (_, units) in enumerate(BLOCKS, 1):
        for unit in range(1, units + 1):
            stride = 1 + (block < 4 and unit == units if is_arm else block > 1 and unit == 1)
            shortcut = convolve(x, (block, unit, 0), stride) if unit == 1 else x[..., ::stride, ::stride]
            x = convolve(convolve(x, (block, unit, 1)).relu(), (block, unit, 2), stride).relu()
            x = (convolve(x, (block, unit, 3)) + shortcut).relu()
    return functional.linear(x.mean((2, 3)), head[0].flatten(1), head[1]).numpy()


def our_logits(pretrained, x, fast_math=False):
    ctx = gl.Context(fast_math=fast_math)
    images = ctx.input(x.shape)
    return ctx.graph(pretrained.build(ctx)(images)).freeze().run({images: x})


def prepared(pretrained, *names):
    preprocessing = pretrained.preprocessing
    return np.concatenate([preprocessing.normalize(preprocessing.crop(photos.read_photo(PHOTOS / n))) for n in names])


def from_hub(repository):
    try:
        return open_weights(repository)
    except OSError as error:
        pytest.skip(f"the weights are out of reach: {error}")


def transformers_names(block, unit, conv):
    part = f"layer.{conv - 1}" if conv else "shortcut"
    stem = f"resnet.encoder.stages.{block - 1}.layers.{unit - 1}.{part}" if block else "resnet.embedder.embedder"
    return f"{stem}.convolution", f"{stem}.normalization"


def timm_names(block, unit, conv):
    stem = f"layer{block}.{unit - 1}." if block else ""
    return (f"{stem}conv{conv}", f"{stem}bn{conv}") if conv else (f"{stem}downsample.0", f"{stem}downsample.1")


def arm_names(block, unit, conv):
    stem = (f"block{block}_unit_{unit}_bottleneck_v1_" if block else "") + (f"conv{conv}" if conv else "shortcut")
    return [
        f"{stem}_weights",
        *(f"{stem}_BatchNorm_{end}" for end in ("moving_mean", "moving_variance", "gamma", "beta")),
    ]


@pytest.mark.parametrize(
    ("repository", "names", "head", "crop_share"),
    [
        ("microsoft/resnet-50", transformers_names, "classifier.1", 0.875),
        ("timm/resnet50.a1_in1k", timm_names, "fc", 0.95),
    ],
    ids=["microsoft", "timm"],
)
def test_real_weights_give_pytorchs_logits_on_photos(repository, names, head, crop_share):
    pretrained = from_hub(repository)
    assert (pretrained.preprocessing.crop_share, pretrained.preprocessing.interpolation) == (crop_share, "BICUBIC")
    tensors, x = load_file(pretrained.path), prepared(pretrained, "chelsea.png", "coffee.png")

    def layer(*place):
        conv, norm = names(*place)
        return [tensors[f"{conv}.weight"], *(tensors[f"{norm}.{end}"] for end in STATISTICS)]

    expected = reference_logits(x, layer, (tensors[f"{head}.weight"], tensors[f"{head}.bias"]), False)
    np.testing.assert_allclose(our_logits(pretrained, x), expected, rtol=0, atol=1e-3)
    np.testing.assert_allclose(our_logits(pretrained, x, fast_math=True), expected, rtol=0, atol=1e-2)


def test_the_command_names_what_is_in_the_photos(capsys):
    folder = from_hub("timm/resnet50.a1_in1k").path.parent
    from_hub("microsoft/resnet-50")
    for options in ([], ["--weights", folder]):
        lines = output(capsys, main, PHOTOS / "chelsea.png", *options, PHOTOS / "coffee.png").splitlines()
        assert len(lines) == 12
        assert "cat" in lines[1]
        assert "espresso" in lines[7]


@pytest.fixture(scope="module")
def arm_folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("arm"), np.random.default_rng(0)
    folder = root / "cnn_data" / "resnet50_model"
    folder.mkdir(parents=True)

    def write(name, shape, low, high):
        np.save(folder / name, low + (high - low) * rng.random(shape, np.float32))

    filters, channels = {(0, 0, 1): (64, 3, 7)}, 64
    for block, (width, units) in enumerate(BLOCKS, 1):
        for unit in range(1, units + 1):
            sizes = [(4 * width, channels, 1), (width, channels, 1), (width, width, 3), (4 * width, width, 1)]
            filters |= {(block, unit, conv): size for conv, size in enumerate(sizes) if conv or unit == 1}
            channels = 4 * width
    for place, (rows, columns, side) in filters.items():
        weight, mean, variance, gamma, beta = arm_names(*place)
        bound = np.sqrt(3 / columns).item() / side / (1 if place[0] else 60)
        write(weight, (rows, columns, side, side), -bound, bound)
        for name, centre in ((mean, 0), (variance, 1), (gamma, 1), (beta, 0)):
            write(name, rows, centre - 0.2, centre + 0.2)
    write("logits_weights", (1000, 2048, 1, 1), -0.02, 0.02)
    write("logits_biases", 1000, -1, 1)
    yield folder
    shutil.rmtree(root)


def test_arms_variant_gives_pytorchs_logits(arm_folder, tmp_path, capsys):
    pixels = skimage.data.astronaut()[:224, 100:324]
    x = (pixels - [122.68, 116.67, 104.01]).astype(np.float32).transpose(2, 0, 1)[None]

    def load(names):
        return [torch.tensor(np.load(arm_folder / f"{name}.npy")) for name in names]

    expected = reference_logits(
        x, lambda *place: load(arm_names(*place)), load(["logits_weights", "logits_biases"]), True
    )
    np.testing.assert_allclose(our_logits(open_weights(str(arm_folder)), x), expected, rtol=0, atol=1e-3)

    Image.fromarray(pixels).save(tmp_path / "photo.ppm")
    (tmp_path / "labels.txt").write_bytes("".join(f"né {n}\r\n" for n in range(1000)).encode("utf-8-sig") + b"\r\n")
    text = output(
        capsys, main, tmp_path / "photo.ppm", "--weights", arm_folder.parents[1], "--labels", tmp_path / "labels.txt"
    )
    percentages, indices = np.array(re.findall(r"([\d.]+)% +\d+  né (\d+)\n", text), float).T
    best = torch.tensor(expected[0]).softmax(0).topk(5)
    assert indices.tolist() == best.indices.tolist()
    np.testing.assert_allclose(percentages, 100 * best.values, atol=0.02)


def test_random_weights_are_timed_on_noise(capsys):
    main(["--random-weights", "--variant=v1"])
    text, remarks = capsys.readouterr()
    assert text.count("%") == 5
    assert re.search(r"v1 with random weights on cpu: [\d.]+ ms per image", remarks)


def test_bad_input_is_refused_in_one_line(arm_folder, tmp_path, capsys):
    note, cut, weights = tmp_path / "note.jpg", tmp_path / "cut.jpg", tmp_path / "weights"
    note.write_text("one\ntwo\n")
    cut.write_bytes((PHOTOS / "rocket.jpg").read_bytes()[:30_000])
    assert f"{note}: not an image" in refusal(capsys, main, note, "--random-weights")
    assert f"{cut}: cannot read the image" in refusal(capsys, main, cut, "--random-weights")
    assert "absent.png: No such file" in refusal(capsys, main, "absent.png")
    assert "a/b.safetensors: No such file" in refusal(capsys, main, "--weights=a/b.safetensors")
    assert f"{note}: it has 2 names" in refusal(capsys, main, "--random-weights", "--labels", note)

    shutil.copytree(arm_folder, weights, copy_function=lambda source, link: Path(link).symlink_to(source))
    gamma = weights / "conv1_BatchNorm_gamma.npy"
    gamma.unlink()
    assert f"{gamma}: the weight is missing" in refusal(capsys, main, "--weights", weights)
    np.save(gamma, np.ones(63))
    assert f"{gamma}: the weight has the shape (63,)" in refusal(capsys, main, "--weights", weights)
    np.save(gamma, np.full(64, np.nan))
    assert f"{gamma}: the weight holds values that are not finite" in refusal(capsys, main, "--weights", weights)
    gl.save(tmp_path / "other.npz", {"fc.bias": np.zeros(3)})
    assert "other.npz: the weight conv1.weight is missing" in refusal(capsys, main, "--weights", tmp_path / "other.npz")
    (tmp_path / "config.json").write_text("{")
    assert "cannot use config.json" in refusal(capsys, main, "--weights", tmp_path / "other.npz")


def test_photos_are_read_as_they_look(tmp_path):
    def saved(image, name, **options):
        image.save(tmp_path / name, **options)
        return np.asarray(photos.read_photo(tmp_path / name), int)

    pixels = skimage.data.chelsea()
    photo, grey = Image.fromarray(pixels), np.repeat(pixels[..., :1], 3, axis=2)
    np.testing.assert_array_equal(saved(Image.fromarray(grey[..., 0]), "grey.png"), grey)
    np.testing.assert_array_equal(saved(Image.fromarray(grey[..., 0].astype(np.uint16) * 257), "deep.png"), grey)
    np.testing.assert_array_equal(saved(Image.fromarray(grey[..., 0] / np.float32(255)), "float.tiff"), grey)
    assert np.abs(saved(photo.quantize(), "palette.gif") - pixels).mean() < 4
    assert np.abs(saved(photo.convert("CMYK"), "print.jpg", quality=95) - pixels).mean() < 4
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation tag: turn it clockwise to view it.
    np.testing.assert_array_equal(saved(Image.fromarray(np.rot90(pixels)), "turned.png", exif=exif), pixels)
    alpha = np.full((*pixels.shape[:2], 1), 255, np.uint8)
    alpha[:100] = 0
    np.testing.assert_array_equal(
        saved(Image.fromarray(np.dstack([pixels, alpha])), "cut.png"), np.where(alpha, pixels, 255)
    )


def test_any_size_is_resized_and_cropped():
    preprocessing, photo = photos.Preprocessing(interpolation="bicubic"), Image.fromarray(skimage.data.chelsea())
    expected = np.asarray(photo.resize((384, 256), Image.Resampling.BICUBIC), int)[16:240, 80:304]
    assert np.abs(preprocessing.crop(photo) - expected).max() <= 1
    for size in ((1, 1), (3, 50_000), (225, 223)):
        for way in (preprocessing, photos.ARM):
            np.testing.assert_array_equal(way.crop(Image.new("RGB", size, (9, 9, 9))), np.full((224, 224, 3), 9))
