"""Running the WebAssembly module in Node. `make test-web` builds it and sets the two variables."""

import base64
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

WASM = Path(os.environ.get("GRADLOOM_WASM", "")).absolute()
NODE_BIN = Path(os.environ.get("NODE_BIN", ""))
needs_wasm = pytest.mark.skipif(not os.environ.get("GRADLOOM_WASM"), reason="`make test-web` runs these")

_IMPORTS = f"""
import assert from "node:assert/strict";
import {{ readFileSync, writeFileSync }} from "node:fs";
import {{ loadGraph }} from "{(WASM / "gradloom.mjs").as_uri()}";
"""
_SERVER = """
import { createInterface } from "node:readline";
const ARRAYS = {
  int32: Int32Array, int64: BigInt64Array, float32: Float32Array, float16: Uint16Array, bfloat16: Uint16Array };
for await (const line of createInterface({ input: process.stdin })) {
  const { path, runs } = JSON.parse(line);
  try {
    const graph = await loadGraph(readFileSync(path));
    const fed = (feeds, { name, dtype }) =>
      [name, new (ARRAYS[dtype] ?? Uint8Array)(new Uint8Array(Buffer.from(feeds[name], "base64")).buffer)];
    const results = runs.map((feeds) => graph.run(Object.fromEntries(graph.inputs.map((input) => fed(feeds, input)))));
    const encoded = (array, i) => ({ ...graph.outputs[i], data: Buffer.from(array.buffer).toString("base64") });
    writeFileSync(`${path}.after`, graph.save());
    console.log(JSON.stringify({ results: results.map((outputs) => outputs.map(encoded)) }));
    graph.free();
  } catch (error) {
    console.log(JSON.stringify({ error: error.stack }));
  }
}
"""


def _command(script):
    return [NODE_BIN / "node", "--input-type=module", "--eval", _IMPORTS + script]


def javascript(script):
    """Runs a module that has `assert`, `readFileSync`, `writeFileSync` and `loadGraph`, and returns what it prints."""
    done = subprocess.run(_command(script), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and not done.stderr, done.stderr[-3000:]
    return done.stdout


class Node(subprocess.Popen):
    """One process for many graphs."""

    def __init__(self):
        super().__init__(_command(_SERVER), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, path, runs):
        """A saved graph's outputs for each mapping of names to arrays. It is then saved as PATH.after."""
        encoded = [{name: base64.b64encode(array.tobytes()).decode() for name, array in run.items()} for run in runs]
        print(json.dumps({"path": str(path), "runs": encoded}), file=self.stdin, flush=True)
        reply = json.loads(self.stdout.readline())
        assert "error" not in reply, reply["error"]
        return [
            [np.frombuffer(base64.b64decode(out["data"]), out["dtype"]).reshape(out["shape"]) for out in outputs]
            for outputs in reply["results"]
        ]
