// The JavaScript API, over the C API. The build appends this to Emscripten's loader, which defines createRuntime.

// In the order of gl_dtype. The first kind of array is returned, and any is taken.
const DTYPES = {
  bool: ["Uint8Array"],
  uint8: ["Uint8Array", "Uint8ClampedArray"],
  int32: ["Int32Array"],
  int64: ["BigInt64Array"],
  float16: ["Uint16Array", "Float16Array"],
  bfloat16: ["Uint16Array"],
  float32: ["Float32Array"],
};
const [INPUTS, OUTPUTS, LEAVES] = [0, 1, 2];
const GL_ERROR_INDEX = 5;

let loading, runtime;
const forgotten = new FinalizationRegistry((handle) => runtime._gl_free(handle));

// Any call may grow the memory, which empties the views made before it. So none is kept.
const heap = () => runtime.HEAPU8;
const fields = (address) => new DataView(heap().buffer, address);

// Unlike instanceof, this also knows arrays from another frame or realm.
const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);
const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);

function check(status) {
  if (status === 0) return;
  throw new (status === GL_ERROR_INDEX ? RangeError : Error)(runtime.UTF8ToString(runtime._gl_error_message()));
}

function withMemory(bytes, use) {
  const address = bytes < 2 ** 31 ? runtime._malloc(bytes || 1) : 0;
  if (!address) throw new Error(`cannot allocate ${bytes} bytes of memory`);
  try {
    return use(address);
  } finally {
    runtime._free(address);
  }
}

function withCopy(view, use) {
  return withMemory(view.byteLength, (address) => {
    if (view.byteLength) heap().set(bytesOf(view), address);
    return use(address);
  });
}

// Reads each gl_tensor_info of a list.
function listed(handle, list) {
  return Array.from({ length: runtime._gl_count(handle, list) }, (_, index) => {
    const struct = fields(runtime._gl_info(handle, list, index));
    const [cName, sizes, bytes, rank, dtype] = [0, 4, 8, 12, 16].map((offset) => struct.getUint32(offset, true));
    const shape = Array.from({ length: rank }, (_, axis) => Number(fields(sizes).getBigInt64(8 * axis, true)));
    const info = Object.freeze({
      name: runtime.UTF8ToString(cName),
      dtype: Object.keys(DTYPES)[dtype],
      shape: Object.freeze(shape),
      length: shape.reduce((product, size) => product * size, 1),
    });
    return { info, cName, bytes, index };
  });
}

function named(tensors, name, what) {
  const found = name && tensors.find(({ info }) => info.name === name);
  if (found) return found;
  const names = [...new Set(tensors.map(({ info }) => info.name).filter(Boolean))];
  const known = names.slice(0, 12).join(", ") + (names.length > 12 ? ", ..." : "");
  throw new Error(`the graph has no ${what} named '${String(name)}'; it has ${known || "none"}`);
}

function checkFits({ name, dtype, shape, length }, array) {
  if (!ArrayBuffer.isView(array) || !DTYPES[dtype].includes(kindOf(array)))
    throw new TypeError(`'${name}' is ${dtype}, so it takes ${DTYPES[dtype].join(" or ")}, not ${kindOf(array)}`);
  if (array.length !== length)
    throw new RangeError(`'${name}' has the shape [${shape.join(", ")}]: ${length} elements, not ${array.length}`);
}

function read({ info, bytes }, fill) {
  return withMemory(bytes, (address) => {
    check(fill(address, bytes));
    return new globalThis[DTYPES[info.dtype][0]](heap().buffer.slice(address, address + bytes));
  });
}

class Graph {
  #handle;
  #inputs;
  #outputs;
  #leaves;

  constructor(handle) {
    this.#handle = handle;
    forgotten.register(this, handle, this);
    const lists = [INPUTS, OUTPUTS, LEAVES].map((list) => listed(handle, list));
    [this.#inputs, this.#outputs, this.#leaves] = lists;
    [this.inputs, this.outputs, this.leaves] = lists.map((list) => Object.freeze(list.map(({ info }) => info)));
  }

  run(feeds = {}) {
    this.#checkLive();
    if (kindOf(feeds) !== "Object")
      throw new TypeError(`run takes an object that maps input names to typed arrays, not ${kindOf(feeds)}`);
    // All are checked first, so that a mistake changes nothing.
    const writes = Object.entries(feeds).map(([name, array]) => [named(this.#inputs, name, "input"), array]);
    for (const [{ info }, array] of writes) checkFits(info, array);
    for (const [input, array] of writes) this.#write(input, array);
    check(runtime._gl_run(this.#handle));
    return this.#outputs.map((output) =>
      read(output, (address, bytes) => runtime._gl_get_output(this.#handle, output.index, address, bytes)),
    );
  }

  get(name) {
    this.#checkLive();
    const tensor = named([...this.#inputs, ...this.#leaves, ...this.#outputs], name, "tensor");
    return read(tensor, (address, bytes) => runtime._gl_get(this.#handle, tensor.cName, address, bytes));
  }

  set(name, array) {
    this.#checkLive();
    const tensor = named([...this.#inputs, ...this.#leaves], name, "input or leaf");
    checkFits(tensor.info, array);
    this.#write(tensor, array);
  }

  save() {
    this.#checkLive();
    return withMemory(8, (results) => {
      check(runtime._gl_save_memory(this.#handle, results, results + 4));
      const [data, bytes] = [0, 4].map((offset) => fields(results).getUint32(offset, true));
      try {
        return heap().slice(data, data + bytes);
      } finally {
        runtime._gl_free_memory(data);
      }
    });
  }

  free() {
    forgotten.unregister(this);
    runtime._gl_free(this.#handle);
    this.#handle = 0;
  }

  #checkLive() {
    if (!this.#handle) throw new Error("this graph has been freed");
  }

  #write({ cName, bytes }, array) {
    withCopy(array, (address) => check(runtime._gl_set(this.#handle, cName, address, bytes)));
  }
}

export async function loadGraph(bytes, { memoryLimit = 0 } = {}) {
  if (!["Uint8Array", "ArrayBuffer"].includes(kindOf(bytes)))
    throw new TypeError(`loadGraph takes a file's bytes as a Uint8Array or an ArrayBuffer, not ${kindOf(bytes)}`);
  if (!Number.isSafeInteger(memoryLimit) || memoryLimit < 0)
    throw new RangeError(`memoryLimit must be a whole number of bytes, not ${memoryLimit}`);
  if (!runtime) {
    // After a failed download, the next call tries again.
    runtime = await (loading ??= createRuntime().finally(() => (loading = undefined)));
  }
  const file = ArrayBuffer.isView(bytes) ? bytes : new Uint8Array(bytes);
  return withMemory(20, (options) => {
    const result = options + 16; // After a gl_options.
    fields(options).setInt32(0, 1, true);
    fields(options).setBigInt64(8, BigInt(memoryLimit), true);
    withCopy(file, (address) => check(runtime._gl_load_memory(address, file.length, options, result)));
    return new Graph(fields(result).getUint32(0, true));
  });
}
