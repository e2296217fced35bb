// What Speed Up's panel adds: it keeps the plan in the workflow, draws its curve, and can forget.
import { app } from "../../scripts/app.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { rootGraph } from "./prompt.js";
import { activeTab, post } from "./queues.js";

export const SPEED_UP = "SlipstreamSpeedUp";
const kept = new WeakSet(); // These runs' plans have been written, so an undo or an edit stays.
const givenPlans = new WeakMap(); // For each tab, it maps a plan that a run wrote to the user's own.

const planOf = (node) => node.widgets.find((widget) => widget.name === "plan");
const given = (text) => givenPlans.get(activeTab())?.get(text) ?? text;

/** ComfyUI's cache key holds the plan, so a queue sends the one that the workflow was opened with. */
export function queueGivenPlan(node) {
  planOf(node).serializeValue = () => given(planOf(node).value);
}

/** A saved workflow then samples the same way on another machine. A pin or a link stays. */
export function keepPlan(node, runs) {
  const run = node.type === SPEED_UP && runs.findLast((each) => each.cache?.carried_plan);
  const tracker = activeTab().changeTracker;
  if (!run || kept.has(run) || tracker?.changeCount || app.canvas.pointer?.isDown) return;
  kept.add(run);
  const [widget, text] = [planOf(node), run.cache.carried_plan];
  if (String(widget.value).includes("pinned:") || node.getSlotFromWidget(widget)?.link != null) return;
  givenPlans.set(activeTab(), (givenPlans.get(activeTab()) ?? new Map()).set(text, given(widget.value)));
  (tracker?.captureCanvasState ?? tracker?.checkState)?.call(tracker);
  widget.value = text;
  if (!tracker) return;
  // The page stores this state. Undo has no step for it.
  tracker.activeState = JSON.parse(JSON.stringify(rootGraph().serialize()));
  tracker.updateModified();
}

/** Resolves to the curves of the plan that the node holds, as after a reload. */
export async function storedCurves(node) {
  const curves = planOf(node)?.value ? await post("speed_up/curves", planOf(node).value).catch(() => []) : [];
  return curves.filter((points) => points.length).map((points) => fidelityCurve(points, points[0].job));
}

export function forgetButton(node, whenDone) {
  if (!planOf(node)?.value) return null;
  const button = element("button", "slipstream-forget", "Forget");
  const { dialog, toast } = app.extensionManager;
  const message = "Forget all that Speed Up has learned of this workflow's models? A seed may then give a slightly different picture.";
  button.addEventListener("click", async () => {
    if (!(await dialog.confirm({ title: "Speed Up", message }))) return;
    try {
      await post("speed_up/forget", planOf(node).value);
    } catch (error) {
      return toast.add({ severity: "error", summary: "Nothing was forgotten", detail: error.message });
    }
    planOf(node).value = "";
    whenDone();
  });
  return button;
}
