"""Files that gl.load_graph must refuse. cpp/tests/files_test.cpp mutates good ones under the sanitizers."""

import re
import struct

import gguf
import gradloom as gl
import numpy as np
import pytest
from support.saved_graphs import RECORDED

X, IMAGES = "input dtype=float32 shape=2,3 # x", "input dtype=float32 shape=1,2,4,4 # x"
INDICES, W = "input dtype=int64 shape=2,1,3 # i", "param dtype=float32 shape=2,3 tensor=0 # w"
WINDOW = "after=0,0 before=0,0 dilation=1,1 kernel=2,2 stride=2,2"
ROW = "argument dtype=float32 shape=3"


def scan(input=0, **changes):
    settings = {"arguments": 1, "results": 1, "carries": 0, "sliced": 1, "length": 2, "reverse": 0} | changes
    return f"scan {input} " + " ".join(f"{name}={value}" for name, value in settings.items())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.gguf"


def write(path, nodes, statements=None, version=1):
    """With gguf-py, as the manual describes the format."""
    writer = gguf.GGUFWriter(path, "gradloom")
    writer.add_uint32("gradloom.graph.version", version)
    writer.add_array("gradloom.graph.nodes", nodes)
    writer.add_array("gradloom.graph.statements", statements or [f"output {len(nodes) - 1}"])
    writer.add_tensor("w", np.arange(6, dtype=np.float32).reshape(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def refusal(path, kind=ValueError):
    ctx = gl.Context(threads=1)
    with pytest.raises(kind) as caught:
        gl.load_graph(ctx, path)
    assert "x" not in ctx and "\n" not in str(caught.value)
    assert kind is MemoryError or str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(f"{path}: ")


def test_a_file_from_another_writer_runs(path):
    write(path, [X, W, "multiply 0 1", "sum 2 axes=1 # y"], ["output 3", "write 1 2"])
    graph = gl.load_graph(gl.Context(threads=1), path)
    assert [graph.run({"x": np.full((2, 3), 2)}).tolist() for _ in range(2)] == [[[6], [24]], [[12], [48]]]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([X, "teleport 0"], 'node 1.*the op "teleport" is unknown'),
        ([X, "exp 1"], "cycle"),
        ([X, "exp 2", "exp 1"], "cycle"),
        ([X, "exp -1"], "no such node"),
        ([X, "exp 99999999999999999999"], "not a 64-bit number"),
        ([X, "exp"], "needs inputs"),
        ([X, "iota 0"], "takes no inputs"),
        ([X, ROW], "used outside its scan"),
        ([X, ROW, "add 0 1"], "used outside its scan"),
        ([X, ROW, "add 0 1", scan(results=2)], "scan does not take"),
        ([X, ROW, scan(length=3)], "scan does not take"),
        ([X, ROW, scan(carries=1)], "scan does not take"),
        ([X, ROW, scan(sliced=-1)], "scan does not take"),
        ([X, ROW, scan(arguments=0)], "scan does not take"),
        ([X, ROW, scan(results=2)], "cycle"),
        ([X, ROW, *(scan(1, results=1 + depth, carries=1, sliced=0) for depth in range(20))], "nested more than 16"),
        ([X, "add 0"], "add does not take"),
        ([X, "exp 0 0 0 0"], "exp does not take"),
        ([X, "bitwise_and 0 0"], "needs integers"),
        ([INDICES, "exp 0"], r"exp does not take .*int64\(2, 1, 3\)"),
        ([X, "where 0 0 0"], "must be bool"),
        ([X, "exp 0 base=2"], 'unknown attribute "base"'),
        ([X, "cast 0"], "lacks the attribute dtype"),
        ([X, "cast 0 dtype=float64"], 'dtype "float64" is unknown'),
        ([X, "cast 0 dtype=bool dtype=bool"], "twice"),
        ([X, "standardize 0 epsilon=0.1"], "bits of a double"),
        ([X, "reshape 0 shape=7"], "reshape does not take"),
        ([X, "reshape 0 shape=4294967296,4294967296"], r"2\*\*48"),
        ([X, "reshape 0 shape=-2,-3"], "negative"),
        ([X, "broadcast 0 shape=3,3"], "broadcast does not take"),
        ([X, "permute 0 axes=1,1"], "permute does not take"),
        ([X, "slice 0 axis=1 count=2 start=2 step=1"], "slice does not take"),
        ([X, "slice 0 axis=1 count=3 start=0 step=-9223372036854775808"], "slice does not take"),
        ([X, "slice 0 axis=2 count=1 start=0 step=1"], "slice does not take"),
        ([X, "assemble 0 0 axis=0 size=4 starts=0,1"], "assemble does not take"),
        ([X, "assemble 0 axis=0 size=4 starts=9223372036854775807"], "assemble does not take"),
        ([X, "sum 0 axes=2"], "out of range"),
        ([X, "matmul 0 0"], "matmul does not take"),
        ([X, "argsort 0 count=4 largest=0"], "argsort does not take"),
        ([X, "output 0 dtype=float32 index=1 shape=2,3"], "output does not take"),
        ([X, "rms_norm 0 epsilon=0x0", "output 1 dtype=float32 index=1 shape=2,3"], "output does not take"),
        ([X, INDICES, "gather 0 1 rechecks=0 wraps=0"], "gather does not take"),
        ([X, INDICES, "label_loss 0 1 ignore=0"], "label_loss does not take"),
        ([X, "dequantize 0 format=12000"], "dequantize does not take"),
        ([X, "random 0 shape=2 stream=0"], "random does not take"),
        ([X, "update_slice 0 0 0 axis=0"], "update_slice does not take"),
        ([X, "exp 0", "update_state 0 1 0 keep=0x0"], "update_state does not take"),
        ([X, "host_call 0 call=0"], "cannot hold the op host_call"),
        ([IMAGES, "attention 0 0 0 0 0 scale=0x0"], "attention does not take"),
        ([IMAGES, "rotary 0 0 0 interleaved=0"], "rotary does not take"),
        ([IMAGES, f"max_pool_grad 0 0 {WINDOW}"], "max_pool_grad does not take"),
        ([IMAGES, f"max_pool 0 {WINDOW.replace('stride=2,2', 'stride=0,2')}"], "stride"),
        ([IMAGES, f"max_pool 0 {WINDOW.replace('kernel=2,2', 'kernel=2')}"], "2 values"),
        ([IMAGES, f"sum_pool_grad 0 scale=0x0 size=4,4 {WINDOW}"], "sum_pool_grad does not take"),
        ([IMAGES, f"conv_filter_grad 0 0 groups=1 shape=2,2,2,2 {WINDOW}"], "conv_filter_grad does not take"),
        (["iota dtype=float32 shape=3"], "cannot give"),
        (["input dtype=float32 shape=" + ",".join("1" * 17) + " # x"], "17 dimensions"),
        (["input dtype=float32 shape=2"], "has no name"),
        ([X, X], "shares its name"),
        ([W, W], "another leaf's"),
        ([W.replace("tensor=0", "tensor=1")], "missing"),
        ([W.replace("2,3", "2,4")], r'"w" is f32\(2, 3\)'),
        ([W.replace("float32", "int32")], r'"w" is f32\(2, 3\)'),
        ([b"input dtype=float32 shape=2 # \xff"], "not UTF-8"),
    ],
)
def test_nodes(path, nodes, message):
    assert re.search(message, refusal(write(path, nodes)))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["output 4"], "no such node"),
        (["output"], "unknown"),
        (["explode 1"], "needs? a newer gradloom"),
        (["write 2 0"], "not an input, a parameter or state"),
        (["write 1 3"], "cannot write"),
        (["write 1 2", "write 1 0"], "twice"),
        (["frozen", "write 1 2"], "frozen"),
        (["gradient 1 3"], "does not fit"),
        (["gradient 1 2"], "no accumulator"),
        (["accumulator 1 1"], "must be a state"),
        (["parameter 2"], "must be a param"),
        (["step_count 1 0"], "must be a state"),
    ],
)
def test_statements(path, statements, message):
    assert re.search(message, refusal(write(path, [X, W, "add 0 1", "sum 2 axes=0"], statements)))


def test_versions_and_other_files(path):
    assert "version 2" in refusal(write(path, [X], version=2)) and "newer gradloom" in refusal(path)
    gl.save(path, {"w": np.ones(3)})
    assert "not a saved graph" in refusal(path)
    path.write_bytes(b"PK\3\4")
    assert "not a GGUF file" in refusal(path)
    path.write_bytes(b"")
    assert "empty" in refusal(path)


def test_a_file_cut_anywhere(path):
    whole = write(path, [X, W, "add 0 1"]).read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        assert "truncated" in refusal(path)


@pytest.mark.parametrize("number", [2**31, 2**32 + 32, 2**62, 2**63, 2**64 - 32, 2**64 - 1])
def test_counts_sizes_and_offsets_that_overflow(path, number):
    whole = (RECORDED / "classifier.gguf").read_bytes()
    nodes, shape = whole.index(b"graph.nodes") + 19, whole.index(struct.pack("<Q", 5) + b"first") + 17
    # The tensors, the keys, a key's length, the nodes, a node's length, two sizes, and an offset.
    for place in (8, 16, 24, nodes, nodes + 8, shape, shape + 8, shape + 20):
        path.write_bytes(whole[:place] + struct.pack("<Q", number) + whole[place + 8 :])
        assert "truncated or corrupt" in refusal(path)


def test_more_memory_than_there_is(path):
    assert "bytes" in refusal(write(path, [f"input dtype=float32 shape={2**46} # x"]), MemoryError)
    graph = gl.load_graph(gl.Context(threads=1), write(path, [W, f"broadcast 0 shape={2**43},2,3", "exp 1"]))
    with pytest.raises(MemoryError):
        graph.run()
