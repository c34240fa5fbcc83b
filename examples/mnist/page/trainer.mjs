// The second panel: it has the worker train, and shows how that goes.
import { Chart } from "./chart.mjs";

const GOAL = 0.97;
const FILE_NAME = "mnist-cnn.gguf";
const $ = (id) => document.getElementById(id);
const grouped = (number) => Math.round(number).toLocaleString("en");

/** Returns a function that runs one of the worker's commands. */
function startWorker() {
  const worker = new Worker("worker.mjs", { type: "module" });
  const failure = new Promise((_, reject) => (worker.onerror = () => reject(new Error("the worker could not run"))));
  return (command) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => ("error" in data ? reject(new Error(data.error)) : resolve(data.result));
      failure.catch(reject);
      worker.postMessage(command);
    });
}

/** Calls `onNetwork` with the network's file after each test, and with nothing when training starts over. */
export async function startTrainer(onNetwork) {
  const ask = startWorker();
  const losses = new Chart($("loss-chart"), { ticks: [0.03, 0.1, 0.3, 1, 3], scale: Math.log });
  const accuracies = new Chart($("accuracy-chart"), {
    ticks: [0, 0.7, 0.9, GOAL, 0.99],
    scale: (accuracy) => -Math.log(1 - accuracy),
    label: (accuracy) => `${Math.round(100 * accuracy)}%`,
    goal: GOAL,
  });
  let steps, stepsPerTest, tested, hasReachedGoal, isTraining;

  function showState(status, action) {
    $("status").textContent = status;
    $("train").textContent = action ?? $("train").textContent;
    $("train").disabled = !action;
    $("reset").disabled = $("download").disabled = !action || isTraining || !tested;
  }

  async function reset() {
    showState("Loading the digits…");
    const { trainCount, testCount } = await ask("start");
    [steps, tested, hasReachedGoal] = [0, undefined, false];
    stepsPerTest = testCount > 2000 ? 200 : 100;
    for (const chart of [losses, accuracies]) chart.clear();
    for (const id of ["accuracy", "loss", "steps", "speed"]) $(id).textContent = "–";
    await onNetwork();
    showState(`${grouped(trainCount)} digits to learn from, and ${grouped(testCount)} to test on`, "Train");
  }

  async function train() {
    let status = "Paused";
    showState(hasReachedGoal ? "Training until you pause…" : `Training to ${100 * GOAL}%…`, "Pause");
    while (isTraining) {
      const { steps: more, loss, speed } = await ask("advance");
      losses.add((steps += more), loss);
      $("loss").textContent = loss.toFixed(3);
      $("steps").textContent = grouped(steps);
      $("speed").textContent = grouped(speed);
      if (steps % stepsPerTest === 0) await test();
      if (!hasReachedGoal && tested?.accuracy >= GOAL)
        [hasReachedGoal, isTraining, status] = [true, false, `Reached ${100 * GOAL}% on the test digits`];
    }
    if (tested?.steps !== steps) await test();
    showState(status, "Keep training");
  }

  async function test() {
    tested = { steps, ...(await ask("test")) };
    accuracies.add(steps, tested.accuracy);
    $("accuracy").textContent = `${(100 * tested.accuracy).toFixed(2)}%`;
    await onNetwork(tested.file);
  }

  $("train").onclick = () => {
    isTraining = !isTraining;
    return isTraining ? train() : showState("Pausing…");
  };
  $("reset").onclick = reset;
  $("download").onclick = () => {
    const href = URL.createObjectURL(new Blob([tested.file]));
    Object.assign(document.createElement("a"), { href, download: FILE_NAME }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  await reset();
}
