"""The JavaScript API, its errors and its type declarations."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
from support import ROOT
from support.wasm import NODE_BIN, WASM, javascript, needs_wasm

pytestmark = needs_wasm

LOAD = """
const file = new Uint8Array(readFileSync("step.gguf"));
const graph = await loadGraph(file);
const feeds = { x: new Float32Array([1, 0, 0, 0, 1, 0]), y: new BigInt64Array([0n, 1n]) };
"""


@pytest.fixture(autouse=True)
def step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ctx = gl.Context(threads=1)
    logits = gl.linear(ctx.input((2, 3), name="x"), ctx.param(np.zeros((2, 3)), name="wé"))
    loss = gl.cross_entropy(logits, ctx.input(2, "int64", name="y"))
    loss.name = "loss"
    ctx.graph(loss, logits).backward(loss).optimize(gl.optim.SGD(1.0, momentum=0.5)).save("step.gguf")


def with_graph(script):
    return javascript(LOAD + script)


def test_a_graph_describes_itself():
    with_graph("""
    assert.deepEqual(graph.inputs, [
      { name: "x", dtype: "float32", shape: [2, 3], length: 6 }, { name: "y", dtype: "int64", shape: [2], length: 2 }]);
    assert.deepEqual(graph.outputs.map(({ name, shape }) => [name, shape]), [["loss", []], ["", [2, 2]]]);
    assert.deepEqual(graph.leaves.find(({ name }) => name === "wé").shape, [2, 3]);
    """)


def test_run_get_and_set_copy_their_arrays():
    with_graph("""
    const [loss, logits] = graph.run(feeds);
    assert.ok(Math.abs(loss[0] - Math.LN2) < 1e-6);
    assert.deepEqual(graph.get("loss"), loss);
    assert.deepEqual(graph.get("wé"), new Float32Array([0.25, -0.25, 0, -0.25, 0.25, 0]));
    const weights = new Float32Array([9, 1, 2, 3, 4, 5, 6, 9]).subarray(1, 7);
    graph.set("wé", weights);
    weights.fill(0);
    assert.deepEqual(graph.run()[1], new Float32Array([1, 4, 2, 5]));
    assert.deepEqual(logits, new Float32Array(4));
    """)


def test_a_saved_graph_goes_on_bit_for_bit():
    with_graph("""
    graph.run(feeds);
    const saved = graph.save();
    const padded = new Uint8Array(saved.length + 3);
    padded.set(saved, 3);
    const copies = await Promise.all([saved, saved.buffer, padded.subarray(3)].map((bytes) => loadGraph(bytes)));
    const later = (each) => [each.run(feeds), each.run(feeds), each.get("wé")];
    const wanted = later(graph);
    for (const copy of copies) assert.deepEqual(later(copy), wanted);
    """)


def test_mistakes_throw_and_change_nothing():
    with_graph("""
    assert.throws(() => graph.run({ x: feeds.x }), /y/);
    graph.run(feeds);
    const [weights, x] = [graph.get("wé"), new Float32Array(6)];
    assert.throws(() => graph.run({ x, z: x }), /no input named 'z'; it has x, y/);
    assert.throws(() => graph.run({ x, y: new Int32Array(2) }), /TypeError: 'y' .*BigInt64Array, not Int32Array/);
    assert.throws(() => graph.run({ x: [1, 2, 3, 4, 5, 6] }), /TypeError.*not Array/);
    assert.throws(() => graph.run({ x: x.subarray(1) }), /RangeError.*6 elements, not 5/);
    assert.throws(() => graph.run([x]), TypeError);
    assert.throws(() => graph.run({ y: new BigInt64Array([0n, 2n]) }), RangeError);
    assert.throws(() => graph.run({ y: new BigInt64Array([0n, 2n ** 32n]) }), RangeError);
    assert.throws(() => graph.get("v"), /no tensor named 'v'/);
    assert.throws(() => graph.set("loss", new Float32Array(1)), /no input or leaf named 'loss'/);
    assert.deepEqual([graph.get("wé"), graph.get("x")], [weights, feeds.x]);
    graph.free();
    graph.free();
    for (const method of ["run", "get", "set", "save"]) assert.throws(() => graph[method](), /has been freed/);
    """)


def test_bad_files_reject_and_leave_the_module_working():
    gl.save("weights.gguf", {"w": np.ones(3, np.float32)})
    with_graph("""
    const isClean = (error) => error.constructor === Error && error.message.length > 10;
    await assert.rejects(loadGraph("step.gguf"), /TypeError.*not String/);
    await assert.rejects(loadGraph(file, { memoryLimit: -1 }), RangeError);
    await assert.rejects(loadGraph(new TextEncoder().encode("<!doctype html><title>404</title>")), /GGUF/);
    await assert.rejects(loadGraph(readFileSync("weights.gguf")), /graph/);
    for (let length = 0; length < file.length - 64; length += 7)
      await assert.rejects(loadGraph(file.subarray(0, length)), isClean);
    let refused = 0;
    for (let place = 0; place < file.length; ++place) {
      for (const flipped of [0x01, 0x80]) {
        const damaged = file.slice();
        damaged[place] ^= flipped;
        try {
          const loaded = await loadGraph(damaged, { memoryLimit: 2 ** 24 });
          loaded.run(feeds);
          loaded.free();
        } catch (error) {
          assert.ok([Error, TypeError, RangeError].includes(error.constructor), `byte ${place}: ${error.stack}`);
          ++refused;
        }
      }
    }
    assert.ok(refused > file.length / 2);
    assert.ok(Math.abs(graph.run(feeds)[0][0] - Math.LN2) < 1e-6);
    """)


@pytest.mark.parametrize("side", [23_000, 2**15, 2**16])
def test_a_graph_beyond_32_bits_is_an_error(side):
    ctx = gl.Context(threads=1)
    x = ctx.input(side, name="x")
    ctx.graph(x[:, None] * x, x[:, None] + x).save("large.gguf")
    with_graph(f"""
    const run = async () => (await loadGraph(readFileSync("large.gguf"))).run({{ x: new Float32Array({side}) }});
    await assert.rejects(run, /^Error: .*(memory|allocate|limit)/);
    graph.run(feeds);
    """)


def test_memory_grows_is_limited_and_is_given_back():
    ctx = gl.Context(threads=1)
    ctx.graph(ctx.input(2**23, name="x") + 1).save("large.gguf")
    with_graph("""
    const [large, x] = [readFileSync("large.gguf"), new Float32Array(2 ** 23).fill(2)];
    await assert.rejects(async () => (await loadGraph(large, { memoryLimit: 2 ** 20 })).run({ x }), /limit/);
    for (let count = 0; count < 40; ++count) {  // Over 2 GB in all.
      const loaded = await loadGraph(large);
      assert.equal(loaded.run({ x })[0].at(-1), 3);
      loaded.free();
    }
    assert.ok(Math.abs(graph.run(feeds)[0][0] - Math.LN2) < 1e-6);
    """)


def test_the_declarations_pass_tsc_and_match_the_module():
    for path in (*WASM.glob("gradloom.*"), Path(__file__).with_name("usage.mts")):
        shutil.copy(path, ".")
    options = ["--strict", "--module", "nodenext", "--target", "es2022", "--lib", "es2022"]
    environment = {"PATH": f"{NODE_BIN}{os.pathsep}{os.environ['PATH']}", "CONDA_PREFIX": NODE_BIN.parent}
    done = subprocess.run(["tsc", *options, "usage.mts"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    script = 'const { use } = await import("./usage.mjs"); console.log(await use(readFileSync("step.gguf")));'
    assert javascript(script) == "x float32 2,3 6\n"


def test_the_manuals_example():
    page = (ROOT / "docs" / "web.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    Path("example.mjs").write_text(re.search(r"```js\n(.*?)```", page, re.DOTALL)[1])
    for path in WASM.glob("gradloom.*"):
        shutil.copy(path, ".")
    subprocess.run([NODE_BIN / "node", "example.mjs"], check=True)
    trained = gl.load_graph(gl.Context(), "trained.gguf")
    assert trained.run({"x": np.eye(2), "labels": [1, 0]})[0] < 0.05
