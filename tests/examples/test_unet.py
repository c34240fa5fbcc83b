import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom_examples.unet.data import Pairs, augment
from gradloom_examples.unet.folders import find_sets
from gradloom_examples.unet.masks import Classes, read_values
from gradloom_examples.unet.model import MEAN_IOU, UNet
from gradloom_examples.unet.train import main
from PIL import Image, ImageFilter
from support.example_commands import output, refusal

from benchmarks.unet import torch_step

THREE = np.repeat(np.repeat(np.uint8([[0, 1, 2], [2, 0, 0]]), 16, 0), 16, 1)
TWO = (THREE > 0).astype(np.uint8)
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [128, 0, 0], [224, 224, 192]])
BORDERED = np.where(np.arange(48) == 5, 3, THREE).astype(np.uint8)


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def with_palette(order):
    mask = Image.fromarray(np.uint8(order)[THREE])
    mask.putpalette(COLOURS[np.argsort(order)].tobytes())
    return mask


def test_it_learns_a_generated_folder_and_saves_the_best_weights_and_pictures(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for number in range(12):
        mask = np.kron(rng.integers(3, size=(2, 3)), np.ones((12, 12))).astype(np.uint8)
        save(tmp_path / "images" / f"{number}.jpg", np.uint8(COLOURS[mask] + rng.integers(60, size=(24, 36, 3))))
        save(tmp_path / "masks" / f"{number}_mask.png", 100 * mask)
    options = ["--size=16", "--width=8", "--epochs=12", "--batch-size=2", "--lr=0.02", "--threads=1"]
    *epochs, kept = output(capsys, main, tmp_path, "-o", tmp_path / "run", *options).splitlines()
    scores = [float(line.split("val_iou=")[1].split()[0]) for line in (*epochs, kept)]
    assert scores[-1] == max(scores) > 0.8
    weights, ctx = gl.load(tmp_path / "run" / "unet.safetensors"), gl.Context(threads=1)
    assert weights.metadata["classes"] == "0 100 200"
    (model := UNet(ctx, 3, 8)).load_state_dict(weights)
    pairs, _ = find_sets(tmp_path)
    assert gl.evaluate(ctx, model, Pairs(pairs, Classes([mask for _, mask in pairs]), 16)).accuracy > 0.9
    for name in ("curves.png", "predictions.png"):
        assert np.asarray(Image.open(tmp_path / "run" / name).convert("L")).std() > 10


def test_the_step_and_the_metric_equal_pytorchs_and_numpys():
    rng, ctx = np.random.default_rng(0), gl.Context(threads=1)
    images, masks = rng.integers(256, size=(2, 16, 16, 3), dtype=np.uint8), rng.integers(3, size=(2, 16, 16))
    masks[:, 0] = -100
    model, data = UNet(ctx, 3, 4), gl.Dataset(images, masks)
    peer = torch_step(model, images, masks, torch.contiguous_format)
    history = gl.fit(ctx, model, data, gl.optim.AdamW(1e-3, weight_decay=0.01), epochs=3)
    assert [epoch.train.loss for epoch in history] == pytest.approx([peer() for _ in range(3)], rel=1e-4)
    scores = rng.normal(size=(2, 3, 16, 16))
    predicted, labels = scores.argmax(1)[masks >= 0], masks[masks >= 0]
    ratios = [np.mean((predicted == labels)[(predicted == kind) | (labels == kind)]) for kind in range(3)]
    found = gl.evaluate(ctx, lambda x: x, gl.Dataset(scores, masks), batch_size=1, metrics={"iou": MEAN_IOU})
    assert found.custom["iou"] == pytest.approx(np.mean(ratios))


def test_augmentation_moves_the_mask_with_the_image():
    mask = THREE[:, :32].astype(np.int16)
    results = [augment((np.uint8(200 * np.eye(3))[mask], mask), np.random.default_rng(seed)) for seed in range(8)]
    assert all(np.mean(image.argmax(2) == moved) > 0.98 for image, moved in results)
    assert {int(moved[0, 0]) for _, moved in results} == {0, 1}  # Mirrored or not.
    assert len({moved.tobytes() for _, moved in results}) > 4


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.png": THREE}, THREE),
        ({"a.bmp": np.uint8([0, 128, 255])[THREE]}, THREE),
        ({"a.tif": np.uint16(1000) * THREE, "b.png": np.uint16(1000) * THREE}, THREE),
        ({"a.png": with_palette([0, 1, 2]), "b.gif": with_palette([2, 0, 1]), "c.png": COLOURS[THREE]}, THREE),
        ({"a.png": TWO, "b.png": 255 * TWO, "c.png": TWO > 0, "d.png": np.dstack(3 * [255 * TWO])}, TWO),
        ({"a.jpg": 255 * TWO}, TWO),
        ({"a.png": Image.fromarray(255 * TWO).filter(ImageFilter.GaussianBlur(0.6))}, TWO),
        ({"a.png": np.dstack([0 * TWO, 255 * TWO])}, TWO),
        ({"a.png": np.uint8([0, 1, 2, 255])[BORDERED]}, np.array([0, 1, 2, -100])[BORDERED]),
        ({"a.png": COLOURS[BORDERED]}, np.array([0, 1, 2, -100])[BORDERED]),
    ],
)
def test_masks_give_the_same_classes_however_they_were_saved(tmp_path, files, expected):
    paths = [save(tmp_path / name, picture) for name, picture in files.items()]
    classes = Classes(paths)
    for path in paths:
        np.testing.assert_array_equal(classes.numbers(read_values(path)), expected)


def test_a_turned_photo_and_a_smaller_mask_fit_together(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = save(tmp_path / "a.png", np.rot90(100 * THREE), exif=exif)
    mask = save(tmp_path / "a_mask.png", THREE[::2, ::2])
    pixels, labels = Pairs([(image, mask)], Classes([mask]), 24)[0]
    assert np.mean(np.rint(pixels[..., 0] / 100) == labels) > 0.95


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        (["Images/A.JPG Masks/a.png", "Images/x/a.jpg Masks/x/a_mask.gif", "Images/b.jpg Masks/b.jpg.png"], []),
        (["a.tif a_mask.tif", "image_1.jpg mask_1.png", "segway.jpg segway-seg.png"], []),
        (["a.jpg labels/a.png"], []),
        (["train/imgs/a.png train/labels/a.png"], ["val/imgs/a.png val/labels/a.png"]),
        (["images/training/a.jpg annotations/training/a.png"], ["images/val/a.jpg annotations/val/a.png"]),
    ],
)
def test_the_usual_layouts_are_found(tmp_path, training, validation):
    sets = [sorted(tuple(tmp_path / name for name in pair.split()) for pair in part) for part in (training, validation)]
    for path in (path for part in sets for pair in part for path in pair):
        path.parent.mkdir(parents=True, exist_ok=True)
        for name in (path.name, f"._{path.name}", "Thumbs.db"):
            path.with_name(name).touch()
    sets[0][0][0].with_name("unlabelled.png").touch()
    assert list(find_sets(tmp_path)) == sets


def test_bad_folders_are_refused_in_one_line(tmp_path, capsys):
    def cause(*options):
        with pytest.raises(SystemExit):
            main([str(tmp_path), "-o", str(tmp_path / "run"), "--size=16", "--threads=1", *options])
        return capsys.readouterr().err.splitlines()[-1]

    assert "No such file" in refusal(capsys, main, tmp_path / "missing")
    assert "found 0 images and 0 masks" in cause()
    for name in "ab":
        save(tmp_path / f"{name}.png", THREE)
        save(tmp_path / f"{name}_mask.png", 0 * THREE)
    assert "2 to 256 classes" in cause()
    save(tmp_path / "b_mask.png", THREE.T)
    assert "b_mask.png: the mask is 32x48, and its image 48x32" in cause()
    assert "have the values 0, 1, 2, and not 7" in cause("--ignore=7")
    (tmp_path / "b_mask.png").write_text("<html>")
    assert "b_mask.png: cannot read the mask" in cause()
    save(tmp_path / "b_mask.gif", THREE)
    assert "could be its mask" in cause()
