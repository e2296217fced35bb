// What Speed Up's panel adds: it keeps the plan in the workflow, draws its curve, and has buttons.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { BYPASSED, allPaths, isLink, rootGraph } from "./prompt.js";
import { activeTab, post } from "./queues.js";
import { asOneChange } from "./wiring.js";

export const SPEED_UP = "SlipstreamSpeedUp";
const SAVED = "slipstream_plan"; // No cache key looks at a node's properties.
const CACHES = [SPEED_UP, "SlipstreamAutoCache", "SlipstreamTeaCache", "SlipstreamCacheDiT", "EasyCache", "LazyCache"];
const NOT_EXPORTED = "Export (API) takes along only what is in plan.";
const kept = new WeakSet(); // These queues' plans have been written, so an undo or a Forget stays.

const inputOf = (node) => node.widgets.find((widget) => widget.name === "plan");
const isTypedIn = (node) => node.getSlotFromWidget(inputOf(node))?.link == null;
const planOf = (node) => node.properties?.[SAVED] || inputOf(node)?.value;
const speedUps = () => [...new Set(allPaths().map((path) => path.at(-1)))].filter((node) => node.type === SPEED_UP);

/** A saved workflow then samples the same way on another machine. */
export function keepPlan(queue) {
  const tracker = activeTab().changeTracker;
  if (!queue.plan || kept.has(queue) || tracker?.changeCount || app.canvas.pointer?.isDown) return;
  kept.add(queue);
  (tracker?.captureCanvasState ?? tracker?.checkState)?.call(tracker);
  for (const node of speedUps()) node.properties[SAVED] = queue.plan;
  if (!tracker) return;
  // The page stores this state. Undo has no step for it.
  tracker.activeState = JSON.parse(JSON.stringify(rootGraph().serialize()));
  tracker.updateModified();
}

/** Resolves to the curves of the plan that the node holds, as after a reload. */
export async function storedCurves(node) {
  const curves = planOf(node) ? await post("speed_up/curves", planOf(node)).catch(() => []) : [];
  return curves.filter((points) => points.length).map((points) => fidelityCurve(points, points[0].job));
}

/** The queue's own prompt has the seed of its picture, which the widget may have left. */
async function samplePlainly({ prompt, workflow }) {
  const [output, saved] = structuredClone([prompt, workflow]);
  const isCache = (value) => isLink(value) && CACHES.includes(prompt[value[0]]?.class_type);
  const source = (value) => (isCache(value) ? source(prompt[value[0]].inputs.model) : value);
  for (const [id, { class_type, inputs }] of Object.entries(output)) {
    if (CACHES.includes(class_type)) delete output[id];
    for (const name in inputs) inputs[name] = source(inputs[name]);
  }
  for (const { nodes } of [saved, ...(saved.definitions?.subgraphs ?? [])]) for (const node of nodes) if (CACHES.includes(node.type)) node.mode = BYPASSED;
  await api.queuePrompt(0, { output, workflow: saved });
}

function putIntoPlan(plan) {
  return asOneChange(() => speedUps().filter(isTypedIn).forEach((node) => (inputOf(node).value = plan)));
}

async function forget(whenDone) {
  const message = "Forget all that Speed Up has learned of this workflow's models, and empty plan? A seed may then give a slightly different picture.";
  if (!(await app.extensionManager.dialog.confirm({ title: "Speed Up", message }))) return;
  const plans = speedUps().flatMap((node) => [node.properties[SAVED], inputOf(node).value]);
  // A plan that cannot be read names no model, and is emptied all the same.
  const isReadable = (plan) => post("speed_up/curves", plan).then(() => true, () => false);
  for (const plan of new Set(plans.filter(Boolean))) if (await isReadable(plan)) await post("speed_up/forget", plan);
  for (const node of speedUps()) delete node.properties[SAVED];
  await putIntoPlan("");
  whenDone();
}

function button(text, title, press) {
  const node = Object.assign(element("button", "slipstream-button", text), { title });
  const fail = (error) => app.extensionManager.toast.add({ severity: "error", summary: `${text} failed`, detail: error.message });
  node.addEventListener("click", () => press().catch(fail));
  return node;
}

/** `queue` is the one whose result the node shows. `redraw` is told whether all was forgotten. */
export function buttons(node, queue, redraw) {
  const learned = node.properties?.[SAVED];
  const isNews = learned && isTypedIn(node) && inputOf(node).value !== learned;
  const row = [
    queue && button("Sample this one plainly", "Queues this very picture again, with nothing skipped.", () => samplePlainly(queue)),
    isNews && button("Put into plan", "Another machine is then fast from its first picture.", () => putIntoPlan(learned).then(() => redraw(false))),
    planOf(node) && button("Forget", "Drops all that it knows of this workflow's models.", () => forget(() => redraw(true))),
    isNews && !inputOf(node).value && element("span", "slipstream-hint", NOT_EXPORTED),
  ].filter(Boolean);
  return row.length ? element("div", "slipstream-buttons", ...row) : null;
}
