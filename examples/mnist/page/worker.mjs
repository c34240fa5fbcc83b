// Trains the CNN. Each message names a command, and gets its result or an error in reply.
import { PIXELS, fetchBytes, fetchDigits, largest, logitsOf } from "./digits.mjs";
import { loadGraph } from "./gradloom.mjs";

const STEPS_AT_ONCE = 20;
const AVERAGE = "average.";

let step, network, train, test, order;

/** Every index once, in a new order each time, for ever. It is seeded, so that a run can be repeated. */
function* shuffled(count) {
  const indices = Uint32Array.from({ length: count }, (_, i) => i);
  for (let state = 1; ; ) {
    for (let i = 0; i < count; ++i) {
      state = (state * 48271) % 0x7fffffff;
      const other = i + (state % (count - i));
      [indices[i], indices[other]] = [indices[other], indices[i]];
      yield indices[i];
    }
  }
}

const commands = {
  async start() {
    for (const graph of [step, network]) graph?.free();
    const graphs = ["step.gguf", "untrained.gguf"].map((name) => fetchBytes(name).then(loadGraph));
    [step, network, train, test] = await Promise.all([...graphs, fetchDigits("train"), fetchDigits("test")]);
    order = shuffled(train.labels.length);
    return { trainCount: train.labels.length, testCount: test.labels.length };
  },

  advance() {
    const { length } = step.inputs.find(({ name }) => name === "labels");
    const [images, labels] = [new Uint8Array(length * PIXELS), new BigInt64Array(length)];
    const began = performance.now();
    let total = 0;
    for (let count = 0; count < STEPS_AT_ONCE; ++count) {
      for (let row = 0; row < length; ++row) {
        const index = order.next().value;
        images.set(train.image(index), row * PIXELS);
        labels[row] = BigInt(train.labels[index]);
      }
      const [loss] = step.run({ images, labels });
      total += loss[0];
    }
    const seconds = (performance.now() - began) / 1000;
    return { steps: STEPS_AT_ONCE, loss: total / STEPS_AT_ONCE, speed: (STEPS_AT_ONCE * length) / seconds };
  },

  test() {
    for (const { name } of step.leaves) {
      if (name.startsWith(AVERAGE)) network.set(name.slice(AVERAGE.length), step.get(name));
    }
    const right = logitsOf(network, test.images).filter((logits, i) => largest(logits) === test.labels[i]);
    return { accuracy: right.length / test.labels.length, file: network.save() };
  },
};

onmessage = async ({ data }) => {
  try {
    postMessage({ result: await commands[data]() });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
