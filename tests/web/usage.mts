// Uses all that is declared. It is compiled by tsc, and then run.
import { type DType, type Graph, type LoadOptions, type TensorInfo, loadGraph } from "./gradloom.mjs";

export async function use(file: Uint8Array): Promise<string> {
  const options: LoadOptions = { memoryLimit: 2 ** 24 };
  const graph: Graph = await loadGraph(file, options);
  const [loss] = graph.run<[Float32Array, Float32Array]>({ x: new Float32Array(6), y: new BigInt64Array(2) });
  graph.set("wé", graph.get<Float32Array>("wé").fill(loss[0]));
  const copy = await loadGraph(graph.save().buffer);
  graph.free();
  const tensors: TensorInfo[] = [...copy.inputs, ...copy.outputs, ...copy.leaves];
  const dtype: DType = tensors[0].dtype;
  return [tensors[0].name, dtype, tensors[0].shape, tensors[0].length].join(" ");
}

export function misuse(graph: Graph): void {
  // @ts-expect-error
  loadGraph("step.gguf");
  // @ts-expect-error
  graph.run({ x: [1, 2] });
  // @ts-expect-error
  graph.set("wé", new Float64Array(6));
  // @ts-expect-error
  graph.inputs[0].shape[0] = 1;
}
