"""Long arrays of strings, which are read by the block."""

import random

import gguf
import gradloom as gl
import pytest

AWKWARD = ["", "\0", "a\0", "\0a", "\0" * 8, "\1" + "\0" * 7 + "a", "a" * 255, "a" * 256, "é" * 200, "a" * 70_000]


def write(path, strings, order="LITTLE"):
    writer = gguf.GGUFWriter(path, "test", endianess=gguf.GGUFEndian[order])
    writer.add_array("strings", strings)
    writer.add_string("next", "value")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_every_string_comes_back(tmp_path, order):
    rng, strings = random.Random(0), []
    for awkward in [*AWKWARD, *AWKWARD, b"\xe2\x96", b"\x81"]:
        strings += ["".join(rng.choices("aé▁🦙", k=rng.randint(1, 40))) for _ in range(rng.choice([0, 70, 1500]))]
        strings.append(awkward.decode("utf-8", "surrogateescape") if isinstance(awkward, bytes) else awkward)
    strings += ["last"] * 200
    metadata = gl.load(
        write(tmp_path / "a.gguf", [s.encode("utf-8", "surrogateescape") for s in strings], order)
    ).metadata
    assert metadata["strings"] == strings and metadata["next"] == "value"


def test_a_file_that_ends_inside_the_array_is_an_error(tmp_path):
    data = write(tmp_path / "a.gguf", ["some length"] * 300).read_bytes()
    for size in range(5000, 5020):
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            gl.load(tmp_path / "cut.gguf")
