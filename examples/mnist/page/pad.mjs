// The drawing pad, and how a drawing becomes an image like MNIST's.
import { PIXELS, SIDE } from "./digits.mjs";

// MNIST's digits were scaled to fit a box of 20 pixels, then moved by whole pixels to put their centre of mass on (14, 14).
const BOX = 20;
const CENTRE = 14;
const PEN = 2.4; // The usual width of their strokes.
const PAD_PEN = 32;

function trace(context, strokes, pen, place = (point) => point) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { strokeStyle: "white", lineWidth: pen, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    const [x, y] = place(stroke[0]);
    context.moveTo(x - 0.01, y); // A tap would have no length, and leave no mark.
    for (const point of stroke) context.lineTo(...place(point));
  }
  context.stroke();
}

function centreOfMass(image) {
  const moment = (place) => image.reduce((sum, ink, i) => sum + ink * place(i), 0);
  const mass = moment(() => 1);
  return [moment((i) => i % SIDE) / mass, moment((i) => Math.floor(i / SIDE)) / mass];
}

const small = new OffscreenCanvas(SIDE, SIDE).getContext("2d", { willReadFrequently: true });

/** The strokes are scaled before they get their width, so a small drawing gives the same image as a large one. */
function imageOf(strokes) {
  const points = strokes.flat();
  const bound = (pick) => points.reduce((a, b) => [pick(a[0], b[0]), pick(a[1], b[1])]);
  const [low, high] = [bound(Math.min), bound(Math.max)];
  const scale = (BOX - PEN) / Math.max(high[0] - low[0], high[1] - low[1], PAD_PEN);
  const render = (shift) => {
    const place = (value, axis) => (value - (low[axis] + high[axis]) / 2) * scale + SIDE / 2 + shift[axis];
    trace(small, strokes, PEN, (point) => point.map(place));
    const { data } = small.getImageData(0, 0, SIDE, SIDE);
    return Uint8Array.from({ length: PIXELS }, (_, i) => data[4 * i + 3]);
  };
  return render(centreOfMass(render([0, 0])).map((place) => Math.round(CENTRE - place)));
}

/** Shows an image on a canvas of its size, in white on whatever is behind. */
export function paint(canvas, image) {
  const pixels = new ImageData(SIDE, SIDE);
  image?.forEach((ink, i) => pixels.data.set([255, 255, 255, ink], 4 * i));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

export class Pad {
  #context;
  #strokes = [];

  /** Calls `onImage` whenever the drawing changes. */
  constructor(canvas, onImage) {
    this.#context = canvas.getContext("2d");
    const open = new Map(); // The stroke of each pointer that is down.
    const extend = ({ pointerId, clientX, clientY }) => {
      const stroke = open.get(pointerId);
      if (!this.#strokes.includes(stroke)) return;
      const { left, top, width } = canvas.getBoundingClientRect();
      const inside = (offset) => Math.min(Math.max(offset / width, 0), 1) * canvas.width;
      stroke.push([inside(clientX - left), inside(clientY - top)]);
      trace(this.#context, this.#strokes, PAD_PEN);
      onImage(imageOf(this.#strokes));
    };
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      open.set(event.pointerId, []);
      this.#strokes.push(open.get(event.pointerId));
      extend(event);
    });
    canvas.addEventListener("pointermove", extend);
    for (const end of ["pointerup", "pointercancel"]) canvas.addEventListener(end, (event) => open.delete(event.pointerId));
  }

  /** Replaces the drawing with an image, or with nothing. The next stroke starts a new drawing. */
  show(image) {
    const { width, height } = this.#context.canvas;
    this.#strokes = [];
    this.#context.clearRect(0, 0, width, height);
    this.#context.drawImage(paint(small.canvas, image), 0, 0, width, height);
  }
}
