// One sampler run as a bar chart. It knows nothing of ComfyUI: `slipstream compare` inlines it.
import { element } from "./dom.js";
import { STATES, describeStep, duration, figures } from "./wording.js";

const HINT = "Point at a bar, or use the arrow keys, for its distance and threshold.";

/** The time of a full-height bar. A long first step is cut off, so that it flattens nothing. */
export function chartScale(run) {
  const [first = 0, ...rest] = Array.from(run.steps, (step) => step?.ms ?? 0);
  const tallest = Math.max(0, ...rest);
  return tallest ? Math.max(tallest, Math.min(first, 1.5 * tallest)) : first;
}

function column(run, step, scale) {
  if (!step) return element("div", "slipstream-step");
  const bar = element("div", "slipstream-bar");
  bar.style.height = `${Math.min(100, (100 * step.ms) / scale)}%`;
  if (step.index === 0 && run.warmup_ms > 0) {
    const warmup = element("div", "slipstream-warmup");
    const shown = Math.min(step.ms, scale);
    warmup.style.height = `${Math.max(0, 100 * (1 - (step.ms - run.warmup_ms) / shown))}%`;
    bar.append(warmup);
  }
  if (step.communication_share != null) {
    const line = element("div", "slipstream-communication");
    line.style.height = `${100 * step.communication_share}%`;
    bar.append(line);
  }
  // The mark's lane tells the states apart where bars are too thin for a pattern.
  const lanes = element("div", "slipstream-lanes", element("div", "slipstream-mark"));
  const node = element("div", `slipstream-step slipstream-${step.state}`, element("div", "slipstream-well", bar), lanes);
  Object.assign(node.dataset, { index: step.index, state: step.state });
  return node;
}

function plot(run, scale, readout) {
  const slots = Math.max(run.steps.length, run.planned_steps ?? 0);
  const columns = Array.from({ length: slots }, (_, index) => column(run, run.steps[index], scale));
  const node = element("div", `slipstream-plot${slots > 60 ? " slipstream-dense" : ""}`, ...columns);
  let current = -1;
  const point = (index) => {
    columns[current]?.classList.remove("slipstream-current");
    current = run.steps[index] ? index : -1;
    columns[current]?.classList.add("slipstream-current");
    readout.textContent = current < 0 ? HINT : describeStep(run, run.steps[current]);
  };
  columns.forEach((each, index) => each.addEventListener("pointerenter", () => point(index)));
  node.addEventListener("pointerleave", () => point(-1));
  node.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.stopPropagation();
    point(Math.max(0, Math.min(run.steps.length - 1, current + move)));
  });
  Object.assign(node, { tabIndex: 0, role: "group", ariaLabel: `Time of each ${run.unit}` });
  return node;
}

function axis(scale) {
  const lanes = Object.entries(STATES).map(([state, name]) =>
    element("div", `slipstream-${state}`, name, element("span", "slipstream-bar")),
  );
  const ticks = element("div", "slipstream-well", element("div", "", duration(scale)), element("div", "", "0"));
  return element("div", "slipstream-axis", ticks, element("div", "slipstream-lanes", ...lanes));
}

export function runChart(run, title, scale = chartScale(run)) {
  const readout = element("div", "slipstream-readout", HINT);
  readout.ariaLive = "polite";
  const pairs = figures(run).map(([label, value]) => element("div", "", element("dt", "", label), element("dd", "", value)));
  return element(
    "div",
    "slipstream-run",
    element("div", "slipstream-title", title),
    element("div", "slipstream-body", axis(scale), plot(run, scale, readout), element("dl", "slipstream-figures", ...pairs)),
    run.doubt && logLine({ message: run.doubt, warning: true }),
    readout,
  );
}

/** A log line, made hard to miss when it is a warning. */
export function logLine({ message, warning }) {
  return element("div", `slipstream-message${warning ? " slipstream-warning" : ""}`, warning ? `⚠ ${message}` : message);
}
