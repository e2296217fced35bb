// Which workflow tab a prompt was queued from, and the workflow as it was then.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { changes, rootGraph, wouldQueue } from "./prompt.js";

const MOST_KEPT = 100;
const queues = new Map(); // by prompt id
const presses = []; // of the Run button, the latest first

export const activeTab = () => app.extensionManager?.workflow?.activeWorkflow ?? app;

/** Resolves to the answer of one of our routes, or rejects with the server's words. */
export async function post(route, body) {
  const answer = await api.fetchApi(`/slipstream/${route}`, { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body) });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

export function noteQueueing() {
  presses.unshift({ tab: activeTab(), id: rootGraph().id, pressed: wouldQueue() });
  presses.length = Math.min(presses.length, MOST_KEPT);
}

/** Two tabs may hold workflows of one id, as when a template is opened twice. */
function pressOf({ prompt, workflow }) {
  const distance = ({ pressed }) => changes(prompt, prompt, pressed, Object.keys(prompt)).reduce((sum, kind) => sum + (kind === "seed" ? 0.01 : 1), 0);
  const [press] = presses.filter(({ id }) => id === workflow.id).map((each) => [distance(each), each]).sort(([a], [b]) => a - b);
  if (press) return press[1];
  // It was queued before a reload.
  const tabs = [activeTab(), ...(app.extensionManager?.workflow?.openWorkflows ?? [])];
  return { tab: tabs.find((tab) => tab.activeState?.id === workflow.id) };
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
  if (!queue.tab && queue.workflow) Object.assign(queue, pressOf(queue));
  return queue.tab ? queue : null;
}
