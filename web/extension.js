// Connects the server's events to the panels on Slipstream's nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { completeIfReplacement, noteMissingNodes } from "./old_workflows.js";
import { Panel } from "./panel.js";
import { profileMenu, refreshProfiles } from "./profiles.js";
import { activeTab, noteQueueing, queueOf, rootGraph } from "./queues.js";
import { addRun, addSteps, isFinished, resultIn, resultsOf, setReport, setTally } from "./results.js";
import { changeBetween } from "./settings.js";
import { SPEED_UP } from "./speed_up.js";

const SHOWS = {
  [SPEED_UP]: "cache",
  SlipstreamStepTiming: "chart",
  SlipstreamTimingReport: "chart",
  SlipstreamTeaCache: "cache",
  SlipstreamCacheDiT: "cache",
  SlipstreamAutoCache: "cache",
  SlipstreamLearnProfile: "learning",
  SlipstreamMeasureFidelity: "fidelity",
  SlipstreamSequenceParallelLoader: "parallel",
  SlipstreamParallelVAELoader: "parallel",
  SlipstreamEncodeCache: "encode",
};
const CHANGES = {
  settings: "From other settings: the workflow has changed since. Queue it again.",
  seed: "From the last run, which had another seed.",
};
const LOST = "The connection to ComfyUI was lost before the end.";
const CHECK_MS = 400; // the page has no event for every edit, or for a switch of tabs

const panels = new WeakMap();
let shown = new Set(); // the panels that hold a result
let latestQueue = null;
let lastLook = "";
let lastTab = null;
let nextFrame = 0;
let handled = Promise.resolve(); // events wait for the server, and must stay in order

/** Inside subgraphs an id is a path, such as "12:3". After a dot, it is a node's own expansion. */
function nodeAt(id) {
  let node = { subgraph: rootGraph() };
  for (const part of String(id).split(".")[0].split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

const titleOf = (id) => `${nodeAt(id)?.title ?? "Sampler"} #${id}`;

/** What each panel should show now. The instances of a subgraph share their nodes and panels. */
function views() {
  const results = resultsOf(activeTab());
  const workflow = results.size ? rootGraph().serialize() : null;
  const found = new Map();
  for (const [id, result] of results) {
    const node = nodeAt(id);
    const [panel, { queue }] = [panels.get(node), result];
    const isSameNode = queue.workflow.id === workflow.id && node?.comfyClass === queue.prompt[id]?.class_type;
    if (!panel || !isSameNode) continue;
    const other = found.get(panel);
    if (other && other.queue !== queue && other.queue === latestQueue) continue;
    const change = changeBetween(queue.workflow, workflow, [...result.upstream]);
    const isEarlier = queue !== latestQueue && latestQueue?.tab === queue.tab;
    const isComplete = result.runs.length && result.runs.every(isFinished) && !result.activity;
    const statuses = [CHANGES[change], isEarlier && "From an earlier queue.", !isComplete && queue.stopped];
    const runs = other?.queue === queue ? [...other.runs, ...result.runs] : result.runs;
    found.set(panel, { ...result, runs, statuses: statuses.filter(Boolean), isStale: change === "settings", isStopped: Boolean(queue.stopped) });
  }
  return found;
}

function redraw(onlyIfChanged = false) {
  const found = views();
  const look = JSON.stringify([...found].map(([panel, view]) => [panel.key, view.statuses]));
  if (onlyIfChanged && look === lastLook && activeTab() === lastTab) return;
  for (const panel of shown) if (!found.has(panel)) panel.show(null);
  for (const [panel, view] of found) panel.show(view, titleOf);
  [shown, lastLook, lastTab] = [new Set(found.keys()), look, activeTab()];
}

/** Steps may come faster than frames. */
function redrawSoon() {
  cancelAnimationFrame(nextFrame);
  nextFrame = requestAnimationFrame(() => redraw());
}

/** `handle` gets the queue that the event belongs to, if it is one of this page's. */
function listen(event, handle, matters = () => true) {
  api.addEventListener(event, ({ detail }) => {
    if (!detail?.prompt_id || !matters(detail)) return;
    handled = handled
      .then(async () => {
        const queue = await queueOf(detail.prompt_id);
        if (!queue) return;
        latestQueue = Object.assign(queue, { stopped: queue.stopped === LOST ? null : queue.stopped });
        handle(queue, detail);
        redrawSoon();
      })
      .catch((error) => console.warn("Slipstream could not show a result", error));
  });
}

function deliver(add) {
  return (queue, { nodes, upstream, run }) => {
    for (const node of nodes) {
      const result = Object.assign(resultIn(queue, node), { activity: null });
      for (const id of upstream) result.upstream.add(id);
      add(result, run);
    }
  };
}

const ourNodes = (queue) => Object.keys(queue.prompt).filter((id) => queue.prompt[id].class_type in SHOWS);

function stop(queue, why) {
  queue.stopped = why;
  queue.hasEnded = true;
  for (const id of ourNodes(queue)) resultIn(queue, id); // so that no older result passes for this one's
}

function finish(queue) {
  queue.hasEnded = true;
  for (const id of ourNodes(queue)) {
    const earlier = resultsOf(queue.tab).get(id);
    if (earlier) earlier.activity = null;
    if (earlier?.queue === queue || earlier?.runs.length || earlier?.tallies) continue;
    resultIn(queue, id).note = "Nothing ran with this node in this queue. ComfyUI may have reused an earlier result: change the seed.";
  }
}

app.registerExtension({
  name: "slipstream",
  setup() {
    const href = new URL("./chart.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    api.addEventListener("promptQueueing", noteQueueing);
    listen("execution_start", () => {});
    listen("slipstream.steps", deliver(addSteps));
    listen("slipstream.run", deliver(addRun));
    listen("slipstream.run", refreshProfiles, ({ run }) => run.learning);
    listen("slipstream.encode", deliver(setTally));
    listen("slipstream.activity", (queue, { node, text }) => (resultIn(queue, node).activity = text));
    listen(
      "executed",
      (queue, { node, output }) => {
        if (output.slipstream_report) setReport(queue, node, output.slipstream_report.at(-1));
        else Object.assign(resultIn(queue, node), { note: output.slipstream_note.at(-1), activity: null });
      },
      ({ output }) => output?.slipstream_report || output?.slipstream_note,
    );
    listen("execution_success", finish);
    listen("execution_error", (queue, error) => stop(queue, `This queue ended with an error in ${titleOf(error.node_id)}.`));
    listen("execution_interrupted", (queue) => stop(queue, "This queue was cancelled before the end."));
    api.addEventListener("reconnecting", () => {
      handled = handled.then(() => {
        if (latestQueue && !latestQueue.hasEnded) latestQueue.stopped = LOST;
        redraw();
      });
    });
    setInterval(() => redraw(true), CHECK_MS);
  },
  nodeCreated(node) {
    if (node.comfyClass in SHOWS) panels.set(node, new Panel(node, SHOWS[node.comfyClass]));
    if (node.comfyClass === "SlipstreamAutoCache") refreshProfiles();
    completeIfReplacement(node);
  },
  loadedGraphNode(node) {
    panels.get(node)?.showStored();
  },
  getNodeMenuItems(node) {
    return node.comfyClass === "SlipstreamAutoCache" ? profileMenu(node) : [];
  },
  async afterConfigureGraph() {
    await noteMissingNodes(rootGraph());
  },
});
