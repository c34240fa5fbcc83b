"""A model in several files is read whole, or not at all."""

import json

import gguf
import gradloom as gl
import numpy as np
import pytest
from gradloom._cli import main
from safetensors.numpy import save_file
from support import FIXTURES
from support.bad_files import refusal
from support.language_models import write_model

TENSORS = {name: np.float32([number, 1]) for number, name in enumerate("abc")}


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@pytest.fixture
def parts(tmp_path):
    write_model(tmp_path / "model.gguf", split_max_tensors=5, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def sharded(folder, names, index=None):
    for file, (name, array) in zip(names, TENSORS.items(), strict=True):
        save_file({name: array}, folder / file, {"format": "pt"})
    if index:
        (folder / index).write_text(json.dumps({"weight_map": dict(zip(TENSORS, names, strict=True))}))
    return [folder / name for name in names]


NUMBERED = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
LAYOUTS = {
    "indexed": (NUMBERED, "model.safetensors.index.json"),
    "numbered": (NUMBERED, None),
    "named": (["x.safetensors", "y.safetensors", "z.safetensors"], "model.safetensors.index.fp16.json"),
    "upper case": ([name.upper() for name in NUMBERED], "MODEL.SAFETENSORS.INDEX.JSON"),
    "from zero": ([f"model-0000{number}-of-00002.safetensors" for number in range(3)], None),
}


def test_any_part_of_a_split_gguf_gives_the_whole(parts, tmp_path):
    found = [gl.load(path) for path in (*parts, tmp_path)]
    assert main(["convert", str(parts[0]), str(tmp_path / "joined.gguf")]) == 0
    whole = write_model(tmp_path / "whole.gguf")
    assert len(parts) == 4 and (tmp_path / "joined.gguf").read_bytes() == whole.read_bytes()
    for weights in found:
        assert_same(weights, {tensor.name: tensor.data for tensor in gguf.GGUFReader(whole).tensors})
        assert weights.metadata == gl.load(whole).metadata


def test_a_bad_part_of_a_split_gguf_is_named(parts, tmp_path):
    first, second, third, _ = parts
    third.write_bytes(second.read_bytes())
    assert f"{third.name} is not part 3 of 4" in refusal(first)
    third.write_bytes(second.read_bytes()[:-100])
    assert f"{third.name}: truncated" in refusal(first)
    third.unlink()
    assert f"{third.name} is missing" in refusal(first, FileNotFoundError)
    assert "one of a model's 4 parts" in refusal(second.rename(tmp_path / "renamed.gguf"))


def test_saving_a_split_gguf_over_its_parts_rewrites_each(parts):
    expected = {name: array.astype("float16" if array.ndim > 1 else "f") for name, array in gl.load(parts[0]).items()}
    for part in parts:
        assert main(["convert", str(part), str(part), "--type=f16"]) == 0
    assert_same(gl.load(parts[1]), expected)
    assert [len(gguf.GGUFReader(part).tensors) for part in parts] == [0, 5, 5, 1]


@pytest.mark.parametrize(
    ("file", "tensor"),
    [
        ("saved-00001-of-00003.gguf", "a"),
        ("saved.gguf", "a"),
        ("converted.gguf", "a"),
        ("converted-00002-of-00003.gguf", "b"),
        ("converted-00002-of-00003.safetensors", "b"),
        ("epoch-00002-of-00002.safetensors", "a"),
    ],
)
def test_what_an_early_release_wrote_opens_although_it_looks_like_a_part(file, tensor):
    """Release 0.1.0 saved or converted single parts of TENSORS, split in three, and saved "a" after two epochs."""
    with pytest.warns(UserWarning, match="read alone") as warned:
        assert_same(gl.load(FIXTURES / "named_like_parts" / file), {tensor: TENSORS[tensor]})
    assert warned[0].filename == __file__


@pytest.mark.filterwarnings("ignore:.*read alone")
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_whole_model_may_be_saved_under_the_name_of_a_part(tmp_path, suffix):
    weights = gl.load(sharded(tmp_path, NUMBERED)[0])
    gl.save(path := tmp_path / f"copy-00001-of-00003.{suffix}", weights, weights.metadata)
    assert_same(gl.load(path), TENSORS)
    assert gl.load(path).metadata.keys() - {"general.architecture"} == {"format"}


def test_the_command_warns_in_one_line(capsys):
    assert main(["inspect", str(FIXTURES / "named_like_parts" / "converted.gguf")]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("gradloom: ") and "read alone" in line


def test_one_file_does_not_claim_to_be_a_part(tmp_path):
    gl.save(tmp_path / "model.gguf", TENSORS, {"split.no": 0, "split.count": np.uint16(2), "split.tensors.count": 9})
    assert not any(key.startswith("split.") for key in gguf.GGUFReader(tmp_path / "model.gguf").fields)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_shard_the_index_or_the_folder_gives_the_whole(tmp_path, layout):
    shards = sharded(tmp_path, *LAYOUTS[layout])
    for path in (tmp_path, *tmp_path.iterdir()):
        assert_same(gl.load(path), TENSORS)
        assert gl.load(path).metadata == {"format": "pt"}
    for shard in shards:
        assert main(["convert", str(shard), str(shard), "--type=f16"]) == 0
    assert_same(gl.load(shards[0]), {name: array.astype("float16") for name, array in TENSORS.items()})
    sharded(tmp_path, *LAYOUTS[layout])
    gl.save(tmp_path / "other.safetensors", {"d": np.float32([1])})
    assert list(gl.load(tmp_path / "other.safetensors")) == ["d"]
    shards[2].write_text("version https://git-lfs.github.com/spec/v1")
    assert f"{shards[2].name}: this is a Git LFS pointer" in refusal(shards[0])
    shards[2].unlink()
    assert f"{shards[2].name} is missing" in refusal(shards[0], FileNotFoundError)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "corrupt"),
        ("{}", "weight_map"),
        ('{"weight_map": {"a": "../a.safetensors"}}', "same folder"),
        (json.dumps({"weight_map": {"z": NUMBERED[0]}}), "lacks the tensor 'z'"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, content, cause):
    sharded(tmp_path, NUMBERED)
    (tmp_path / "model.safetensors.index.json").write_text(content)
    assert cause in refusal(tmp_path / "model.safetensors.index.json")


def test_what_is_ambiguous_is_refused(tmp_path):
    first, second, _ = sharded(tmp_path, NUMBERED)
    second.write_bytes(first.read_bytes())
    assert "tensor 'a' is in" in refusal(first)
    gl.save(tmp_path / "other.gguf", {})
    assert "several models" in refusal(tmp_path)


def test_suffixes_may_be_upper_case(tmp_path):
    for name in ("a.GGUF", "a.SafeTensors", "a.NPZ", "folder"):
        gl.save(tmp_path / name, TENSORS)
        assert_same(gl.load(tmp_path / name), TENSORS)
    upper = (tmp_path / "folder" / "b.npy").rename(tmp_path / "folder" / "b.NPY")
    assert_same(gl.load(tmp_path / "folder"), TENSORS)
    assert_same(gl.load(upper), {"b": TENSORS["b"]})
    np.save(tmp_path / "folder" / "b.npy", [1])
    assert "holds the tensor 'b' too" in refusal(tmp_path / "folder")
