// Decides what each node's panel shows, and whether its result is still that of the workflow on show.
import { allPaths, changes, idOf, isOff, pathOf, rootGraph, titleOf, wouldQueue } from "./prompt.js";
import { activeTab } from "./queues.js";
import { isFinished, resultsOf } from "./results.js";
import { keepPlan } from "./speed_up.js";

const CHANGES = {
  settings: "From other settings: the workflow has changed since. Queue it again.",
  off: "From before this node was turned off.",
  seed: "From the last queue. The seed has changed since.",
};
const enteredBy = new Map(); // For each subgraph's id, it has the id of the node that the user opened.

export function noteEntering({ detail: { subgraph, fromNode } }) {
  enteredBy.set(subgraph.id, fromNode?.id);
}

function viewOf(id, result, now, latestQueue) {
  const { queue, runs } = result;
  const samplers = runs.map((run) => run.display_node).filter((key) => key in queue.prompt);
  const found = changes(queue.prompt, queue.pressed ?? queue.prompt, now, [id, ...samplers]);
  const change = pathOf(id).some(isOff) ? "off" : found.includes("settings") ? "settings" : found[0];
  const isEarlier = queue !== latestQueue && latestQueue?.tab === queue.tab;
  const isComplete = runs.length && runs.every(isFinished) && !result.activity;
  const statuses = [CHANGES[change], isEarlier && "From an earlier queue.", !isComplete && queue.stopped];
  return { ...result, id, statuses: statuses.filter(Boolean), isStale: change === "settings", isStopped: Boolean(queue.stopped) };
}

/** The instances of a subgraph share their nodes, so a node shows the instance that was opened, or else each by name. */
function ofOpenedInstance(views) {
  const [node, holders] = [pathOf(views[0].id).at(-1), (id) => pathOf(id).slice(0, -1)];
  const instances = allPaths().filter((path) => path.at(-1) === node).map(idOf);
  if (instances.length < 2) return views;
  const opened = instances.filter((id) => holders(id).every((holder) => (enteredBy.get(holder.subgraph.id) ?? holder.id) === holder.id));
  const named = (view) => ({ ...view, heading: `In ${titleOf(view.id.slice(0, view.id.lastIndexOf(":")))}` });
  return views.filter(({ id }) => !opened.length || opened.includes(id)).map(named);
}

/** Each node's views, for the nodes of the open tab that have a result. */
export function viewsByNode(latestQueue) {
  const [results, found] = [resultsOf(activeTab()), new Map()];
  const now = results.size ? wouldQueue() : {};
  for (const [id, result] of results) {
    const node = pathOf(id).at(-1);
    if (!node || result.queue.workflow.id !== node.graph.rootGraph.id || node.comfyClass !== result.queue.prompt[id]?.class_type) continue;
    keepPlan(result.queue);
    found.set(node, [...(found.get(node) ?? []), viewOf(id, result, now, latestQueue)]);
  }
  if (latestQueue?.tab === activeTab() && latestQueue.workflow.id === rootGraph().id) keepPlan(latestQueue);
  return new Map([...found].map(([node, views]) => [node, ofOpenedInstance(views)]));
}
