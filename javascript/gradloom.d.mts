export type DType = "bool" | "uint8" | "int32" | "int64" | "float16" | "bfloat16" | "float32";

/** A tensor's elements in row-major order. bool is a Uint8Array; float16 and bfloat16 are their bits in a Uint16Array. */
export type TensorData = Float32Array | BigInt64Array | Int32Array | Uint16Array | Uint8Array;

/** What can be written: also a Uint8ClampedArray to uint8, and a Float16Array to float16. */
export type TensorSource = TensorData | Uint8ClampedArray | { readonly [Symbol.toStringTag]: "Float16Array" };

export interface TensorInfo {
  /** Empty for an output that has none. */
  readonly name: string;
  readonly dtype: DType;
  readonly shape: readonly number[];
  /** The number of elements. */
  readonly length: number;
}

/** Arrays are copied in and out, so they belong to the caller. */
export interface Graph {
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
  /** The parameters, state and constants that have names. */
  readonly leaves: readonly TensorInfo[];

  /**
   * Sets the given inputs and returns the outputs in order. Other inputs keep their values. A training graph also takes
   * one step. The type argument says which arrays you expect, and is not checked.
   */
  run<Outputs extends TensorData[] = TensorData[]>(feeds?: Readonly<Record<string, TensorSource>>): Outputs;
  /** The value of an input or a leaf or, if none has that name, of an output of the last run. */
  get<Data extends TensorData = TensorData>(name: string): Data;
  /** Writes an input, a parameter or state. */
  set(name: string, array: TensorSource): void;
  /** A file of the graph with the values that its leaves have now, which `loadGraph` and Python's `gl.load_graph` read. */
  save(): Uint8Array<ArrayBuffer>;
  /** Gives the graph's memory back. After this, the other methods throw. */
  free(): void;
}

export interface LoadOptions {
  /** In bytes, for the graph's tensors and its runs. By default, all that the module can address. */
  memoryLimit?: number;
}

/** Loads a saved graph. A file that is damaged or too large rejects with an Error that says why. */
export function loadGraph(bytes: Uint8Array | ArrayBuffer, options?: LoadOptions): Promise<Graph>;
