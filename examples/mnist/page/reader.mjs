// The first panel: a drawing or a test digit, and the probabilities that a network gives it.
import { CLASSES, SIDE, fetchBytes, fetchDigits, largest, logitsOf } from "./digits.mjs";
import { loadGraph } from "./gradloom.mjs";
import { Pad, paint } from "./pad.mjs";

const DIGITS_OFFERED = 20;
const $ = (id) => document.getElementById(id);

function softmax(logits) {
  const weights = Array.from(logits, (logit) => Math.exp(logit - Math.max(...logits)));
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

/** Resolves to a function that offers the panel a newly trained network's file, or takes it away. */
export async function startReader() {
  const [served, test] = await Promise.all([fetchBytes("network.gguf").then(loadGraph), fetchDigits("test")]);
  const networks = { served };
  let shown, offered = 0;

  function read(image, caption = "The network sees 28 × 28 pixels.") {
    shown = [image, caption];
    const probabilities = image && softmax(logitsOf(networks[$("network").value], image)[0]);
    const best = image && largest(probabilities);
    [...$("probabilities").children].forEach((row, digit) => {
      const share = image ? `${(100 * probabilities[digit]).toFixed(1)}%` : "";
      row.classList.toggle("best", digit === best);
      row.style.setProperty("--share", share);
      row.querySelector("output").value = share || "–";
    });
    paint($("seen"), image);
    $("answer").value = best ?? "?";
    $("caption").textContent = caption;
    $("hint").hidden = Boolean(image);
  }

  function pick(image, caption) {
    pad.show(image);
    read(image, caption);
  }

  function offerDigits() {
    const buttons = Array.from({ length: Math.min(DIGITS_OFFERED, test.labels.length) }, () => {
      const index = offered++ % test.labels.length;
      const [button, canvas] = ["button", "canvas"].map((tag) => document.createElement(tag));
      button.ariaLabel = `Test digit ${index}`;
      button.append(paint(Object.assign(canvas, { width: SIDE, height: SIDE }), test.image(index)));
      button.onclick = () => pick(test.image(index), `Test digit ${index} has the label ${test.labels[index]}.`);
      return button;
    });
    $("test-digits").replaceChildren(...buttons);
  }

  const pad = new Pad($("pad"), (image) => read(image, "Your drawing, scaled and centred as MNIST's digits were."));
  const row = (_, digit) => `<li>${digit}<span class="bar"></span><output aria-live="off"></output></li>`;
  $("probabilities").innerHTML = Array.from({ length: CLASSES }, row).join("");
  $("network").value = "served"; // A browser may restore the choice from before a reload.
  $("network").onchange = () => read(...shown);
  $("clear").onclick = () => pick();
  $("more").onclick = offerDigits;
  offerDigits();
  read();

  return async (file) => {
    const trained = file && (await loadGraph(file));
    networks.trained?.free();
    networks.trained = trained;
    $("network").options[1].disabled = !trained;
    if (!trained) $("network").value = "served";
    read(...shown);
  };
}
