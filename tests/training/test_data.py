import gzip
import pickle
import struct
import tracemalloc

import gradloom as gl
import numpy as np
import pytest
from gradloom.data import pad_to_buckets

TWO_LABELS = bytes.fromhex("00 00 08 01 00 00 00 02 07 03")


def read(tmp_path, content, name="file"):
    (tmp_path / name).write_bytes(content)
    return gl.read_idx(tmp_path / name)


@pytest.mark.parametrize("name", ["a-idx1-ubyte", "a.idx1-ubyte", "a-idx3-ubyte.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_content_decides_not_the_name(tmp_path, name, pack):
    labels = read(tmp_path, pack(TWO_LABELS), name)
    assert labels.tolist() == [7, 3] and labels.dtype == np.uint8 and labels.flags.writeable


@pytest.mark.parametrize(("code", "letter"), [(0x09, "b"), (0x0B, "h"), (0x0C, "i"), (0x0D, "f"), (0x0E, "d")])
def test_idx_numbers_are_big_endian(tmp_path, code, letter):
    array = read(tmp_path, struct.pack(f">4B2I6{letter}", 0, 0, code, 2, 2, 3, 1, -2, 3, -4, 5, 100))
    assert array.tolist() == [[1, -2, 3], [-4, 5, 100]] and array.dtype == np.dtype(letter)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an IDX file"),
        (TWO_LABELS[:6], "truncated"),
        (TWO_LABELS[:-1], "truncated"),
        (TWO_LABELS + b"\0", "more data"),
        (gzip.compress(TWO_LABELS, mtime=0)[:-3], "truncated"),
        (gzip.compress(TWO_LABELS, mtime=0)[:-8] + bytes(8), "corrupt"),
    ],
)
def test_bad_idx_names_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"labels.idx: .*{cause}"):
        read(tmp_path, content, "labels.idx")


def test_an_idx_header_that_lies_allocates_little(tmp_path):
    tracemalloc.start()
    with pytest.raises(ValueError, match="truncated"):
        read(tmp_path, struct.pack(">4B2I", 0, 0, 8, 2, 2**20, 2**10) + bytes(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_mutated_idx_files_are_read_exactly_or_refused(tmp_path):
    random = np.random.default_rng(0)
    clean = struct.pack(">4B3I", 0, 0, 8, 3, 2, 3, 4) + bytes(range(24))
    accepted = 0
    for trial in range(1500):
        content = bytearray(gzip.compress(clean, mtime=0) if trial % 3 == 0 else clean)
        for _ in range(random.integers(1, 4)):
            place = random.integers(len(content) + 1)
            insertion = random.choice([0, 1, 8, 13, 255, random.integers(256)], random.integers(3)).tolist()
            content[place : place + random.integers(3)] = insertion
        try:
            array = read(tmp_path, content[: random.integers(len(content) * 8)], str(trial))
        except ValueError as error:
            assert str(error).startswith(str(tmp_path)) and "\n" not in str(error)
            continue
        accepted += 1
        plain = gzip.decompress(content) if trial % 3 == 0 else bytes(content)
        body = array.astype(array.dtype.newbyteorder(">")).tobytes()
        assert plain[3:].startswith(struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + body)
    assert 50 < accepted < 1000


@pytest.mark.parametrize(("count", "shard_size"), [(200, 10), (103, 10), (57, 1)])
def test_a_split_never_mixes_and_shuffles_whole_shards(count, shard_size):
    train, validation = gl.Dataset(np.zeros(count), shard_size=shard_size).split(0.2, seed=3)
    assert sorted([*train.indices(), *validation.indices()]) == list(range(count))
    assert len(train) + len(validation) == count and abs(len(validation) - 0.2 * count) <= shard_size
    assert validation.indices().tolist() != list(range(count - len(validation), count))
    orders = [train.indices(seed=3, epoch=epoch) for epoch in (0, 1, 0)]
    assert orders[0].tolist() == orders[2].tolist() != orders[1].tolist()
    for order in orders:
        assert sorted(order) == train.indices().tolist()
        assert (np.diff(order)[order[1:] % shard_size != 0] == 1).all()


def test_bad_datasets_are_refused():
    with pytest.raises(ValueError, match="unequal numbers of samples: 3, 2"):
        gl.Dataset(np.zeros(3), np.zeros(2))
    with pytest.raises(ValueError, match="no samples"):
        gl.Dataset(np.zeros((0, 3)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        gl.Dataset(np.zeros(3)).split(1)
    with pytest.raises(ValueError, match="one shard"):
        gl.Dataset(np.zeros(3), shard_size=10).split(0.5)


@pytest.mark.parametrize("count", [2, 5])
def test_several_targets_are_told_from_one_target_for_each_sample(count):
    x = np.zeros((count, 3))
    assert repr(gl.Dataset(x, (x, x[:, 0]))) == f"Dataset({count} samples of float64(3,), float64(3,), float64())"
    assert repr(gl.Dataset(x, tuple(range(count)))).endswith("of float64(3,), int64())")
    assert repr(gl.Dataset(x, list(np.eye(count)))).endswith(f"of float64(3,), float64({count},))")


def test_data_that_is_not_numeric_is_named():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"age": [1.5, 2.5], "member": [True, False], "town": ["a", "b"]})
    with pytest.raises(TypeError, match=r"DataFrame x .*'town' is .*'member' is bool.*astype"):
        gl.Dataset(table, [0, 1])
    with pytest.raises(TypeError, match="y must hold real numbers"):
        gl.Dataset(table[["age", "member"]].astype("float32"), table["town"])
    with pytest.raises(TypeError, match=r"x\['town'\] must hold real numbers"):
        gl.Dataset({"age": [1.5, 2.5], "town": ["a", "b"]})


def test_batches_are_padded_to_the_least_bucket():
    collate = pickle.loads(pickle.dumps(pad_to_buckets([8, 2, 4], {"ids": 9, "tags": -100})))
    rows = [[1, 2, 3], [], [4]]
    samples = [{"ids": row, "tags": np.uint8(row), "label": len(row), "text": "a"} for row in rows]
    batch = collate(samples)
    assert batch["ids"].tolist() == [[1, 2, 3, 9], [9, 9, 9, 9], [4, 9, 9, 9]] and batch["ids"].dtype == np.int64
    assert batch["tags"][2].tolist() == [4, -100, -100, -100] and batch["label"].tolist() == [3, 0, 1]
    np.testing.assert_equal(collate({key: [sample[key] for sample in samples] for key in samples[0]}), batch)
    assert [pad_to_buckets()([np.ones(size)]).shape[1] for size in (1, 8, 9, 100)] == [8, 8, 16, 128]
    label, images = pad_to_buckets([4, 6], axis=(-2, -1))([(0, np.ones((3, 2, 5))), (1, np.ones((3, 3, 1)))])
    assert images.shape == (2, 3, 4, 6) and images.sum((1, 2, 3)).tolist() == [30, 9] and label.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "samples", "cause"),
    [
        ({"buckets": [2]}, [[1, 2, 3]], "length 3, and the last bucket is 2"),
        ({"buckets": []}, [], "at least 1"),
        ({}, [([1], [1]), ([1, 2], [1, 2])], r"part \[1\] differs in shape too"),
        ({"value": {"id": 0}}, [{"ids": [1]}], "not 'id'"),
        ({"value": {1: 0}}, [([1], 1)], "no axis 0"),
        ({}, [np.ones((1, 2)), np.ones((1, 3))], "see `axis`"),
    ],
)
def test_padding_never_cuts_or_guesses(options, samples, cause):
    with pytest.raises(ValueError, match=cause):
        pad_to_buckets(**options)(samples)
