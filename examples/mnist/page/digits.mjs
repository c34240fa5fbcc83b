// What the page and its worker share: fetching digits, and running a network on them.

export const SIDE = 28;
export const PIXELS = SIDE * SIDE;
export const CLASSES = 10;

export async function fetchBytes(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`${name}: ${response.status} ${response.statusText}`);
  return new Uint8Array(await response.arrayBuffer());
}

/** `part` is "train" or "test". */
export async function fetchDigits(part) {
  const [images, labels] = await Promise.all([`${part}-images`, `${part}-labels`].map(fetchBytes));
  return { images, labels, image: (index) => images.subarray(index * PIXELS, (index + 1) * PIXELS) };
}

/** The ten logits of each image. There may be more or fewer images than the graph takes at once. */
export function logitsOf(graph, images) {
  const [{ name, dtype, length }] = graph.inputs;
  const [batch, divisor] = dtype === "uint8" ? [new Uint8Array(length), 1] : [new Float32Array(length), 255];
  const rows = [];
  for (let start = 0; start < images.length; start += length) {
    const pixels = images.subarray(start, start + length);
    for (let i = 0; i < pixels.length; ++i) batch[i] = pixels[i] / divisor;
    const [logits] = graph.run({ [name]: batch });
    for (let i = 0; i < pixels.length / PIXELS; ++i) rows.push(logits.subarray(i * CLASSES, (i + 1) * CLASSES));
  }
  return rows;
}

export const largest = (values) => values.indexOf(Math.max(...values));
