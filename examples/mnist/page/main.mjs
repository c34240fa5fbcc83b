import { startReader } from "./reader.mjs";
import { startTrainer } from "./trainer.mjs";

function showError(error) {
  const textContent = `Something went wrong: ${error?.message ?? error}. Check that mnist-web is running, and reload.`;
  Object.assign(document.getElementById("error"), { textContent, hidden: false });
}

addEventListener("unhandledrejection", ({ reason }) => showError(reason));
addEventListener("error", showError);

startReader()
  .then(startTrainer)
  .then(() => (document.querySelector("main").ariaBusy = false));
