// Node's side of wasm.py. For each number that it reads, it takes so many steps, and prints their time and last loss.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const { loadGraph } = await import(process.argv[2]);
const contents = (name) => new Uint8Array(readFileSync(name)).buffer;
const graph = await loadGraph(contents("step.gguf"));
const feeds = { images: new Float32Array(contents("images")), labels: new BigInt64Array(contents("labels")) };

for await (const line of createInterface({ input: process.stdin })) {
  const steps = Number(line);
  const began = process.cpuUsage();
  let loss;
  for (let step = 0; step < steps; ++step) [loss] = graph.run(feeds);
  const { user, system } = process.cpuUsage(began);
  console.log(JSON.stringify([(user + system) / 1e6 / steps, loss[0]]));
}
