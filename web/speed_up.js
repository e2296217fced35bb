// What Speed Up's panel adds: it keeps the plan in the workflow, draws its curve, and can forget.
import { api } from "../../scripts/api.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { activeTab } from "./queues.js";

export const SPEED_UP = "SlipstreamSpeedUp";
const kept = new WeakSet(); // These runs' plans have been written, so an undo or an edit stays.

const planOf = (node) => node.widgets.find((widget) => widget.name === "plan");
const post = (action, plan) => api.fetchApi(`/slipstream/speed_up/${action}`, { method: "POST", body: plan });

function setPlan(node, text) {
  if (planOf(node).value === text) return;
  planOf(node).value = text;
  // The page stores a workflow only when it knows of a change.
  const tracker = activeTab().changeTracker;
  (tracker?.captureCanvasState ?? tracker?.checkState)?.call(tracker);
}

/** A saved workflow then samples the same way on another machine. The user's own pin stays. */
export function keepPlan(node, runs) {
  const run = node.type === SPEED_UP && runs.findLast((each) => each.cache?.plan);
  if (!run || kept.has(run) || String(planOf(node).value).trim().startsWith("pinned:")) return;
  kept.add(run);
  setPlan(node, run.cache.carried_plan);
}

/** Resolves to the curves of the plan that the node holds, as after a reload. */
export async function storedCurves(node) {
  const answer = planOf(node)?.value ? await post("curves", planOf(node).value) : null;
  return answer?.ok ? (await answer.json()).filter((points) => points.length).map(fidelityCurve) : [];
}

export function forgetButton(node, whenDone) {
  if (!planOf(node)?.value) return null;
  const button = element("button", "slipstream-forget", "Forget");
  button.title = "Forget what was learned of this model, and learn it again";
  button.addEventListener("click", async () => {
    await post("forget", planOf(node).value);
    setPlan(node, "");
    whenDone();
  });
  return button;
}
