// Which workflow tab a prompt was queued from, and the workflow as it was then.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { changeBetween } from "./settings.js";

const MOST_KEPT = 100;
const queues = new Map(); // by prompt id
const presses = []; // of the Run button, the latest first

export const rootGraph = () => app.rootGraph ?? app.graph;
export const activeTab = () => app.extensionManager?.workflow?.activeWorkflow ?? app;

export function noteQueueing() {
  const tab = activeTab();
  presses.unshift({ tab, workflow: JSON.parse(JSON.stringify(rootGraph().serialize())) });
  presses.length = Math.min(presses.length, MOST_KEPT);
}

/** Two tabs may hold workflows of one id, as when a template is opened twice. */
function tabOf(workflow) {
  const own = presses.filter((press) => press.workflow.id === workflow.id);
  const withChange = (kind) => own.find((press) => changeBetween(workflow, press.workflow) === kind);
  const press = withChange(null) ?? withChange("seed") ?? own[0];
  if (press) return press.tab;
  // It was queued before a reload.
  const tabs = [activeTab(), ...(app.extensionManager?.workflow?.openWorkflows ?? [])];
  return tabs.find((tab) => tab.activeState?.id === workflow.id);
}

async function queued(promptId) {
  const get = async (route) => (await api.fetchApi(route)).json();
  const running = (await get("/queue")).queue_running.find((item) => item[1] === promptId);
  const [, , prompt, extra] = running ?? (await get(`/history/${promptId}`))[promptId]?.prompt ?? [];
  return { prompt, workflow: extra?.extra_pnginfo?.workflow };
}

/** Null for a prompt that no open tab queued, such as one from the API. */
export async function queueOf(promptId) {
  if (!queues.has(promptId)) {
    queues.set(promptId, await queued(promptId));
    if (queues.size > MOST_KEPT) queues.delete(queues.keys().next().value);
  }
  const queue = queues.get(promptId);
  queue.tab ??= queue.workflow && tabOf(queue.workflow);
  return queue.tab ? queue : null;
}
