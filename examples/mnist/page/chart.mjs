// A curve over the training steps.

const [LEFT, RIGHT, TOP, BOTTOM] = [36, 12, 6, 18];

export class Chart {
  #svg;
  #axis;
  #points = [];

  /** `ticks` go from the bottom to the top, and `scale` spaces them. One of them may be the `goal`. */
  constructor(svg, { ticks, scale, label = String, goal }) {
    this.#svg = svg;
    this.#axis = { ticks, scale, label, goal };
    new ResizeObserver(() => this.#draw()).observe(svg);
  }

  add(step, value) {
    this.#points.push([step, value]);
    this.#draw();
  }

  clear() {
    this.#points = [];
    this.#draw();
  }

  #draw() {
    const { width, height } = this.#svg.getBoundingClientRect();
    const { ticks, scale, label, goal } = this.#axis;
    const [low, high] = [ticks[0], ticks.at(-1)];
    let span = 500;
    while (span < this.#points.at(-1)?.[0]) span *= 2;
    const x = (step) => LEFT + (step / span) * (width - LEFT - RIGHT);
    const rise = (value) => (scale(Math.min(Math.max(value, low), high)) - scale(low)) / (scale(high) - scale(low));
    const y = (value) => height - BOTTOM - rise(value) * (height - TOP - BOTTOM);

    const parts = ticks.map(
      (tick) => `<line x1="${x(0)}" x2="${x(span)}" y1="${y(tick)}" y2="${y(tick)}" class="${tick === goal ? "goal" : ""}"/>
        <text x="${LEFT - 6}" y="${y(tick) + 4}" text-anchor="end">${label(tick)}</text>`,
    );
    for (let step = 0; step <= span; step += span / 5)
      parts.push(`<text x="${x(step)}" y="${height - 2}" text-anchor="middle">${step}</text>`);
    if (this.#points.length) {
      const curve = this.#points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
      const [first, last] = [0, -1].map((end) => `${x(this.#points.at(end)[0])},${y(low)}`);
      parts.push(`<polygon points="${first} ${curve} ${last}"/><polyline points="${curve}"/>`);
    }
    this.#svg.innerHTML = parts.join("");
  }
}
