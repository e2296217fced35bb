// Connects the server's events to the panels on Slipstream's nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { holdsSampler, speedUpWorkflow } from "./command.js";
import { completeIfReplacement, noteIfMissing, replacementMenu } from "./old_workflows.js";
import { Panel, panels } from "./panel.js";
import { profileMenu, refreshProfiles } from "./profiles.js";
import { titleOf } from "./prompt.js";
import { activeTab, noteQueueing, post, queueOf } from "./queues.js";
import { addRun, addSteps, resultIn, resultsOf, setReport, setTally } from "./results.js";
import { SPEED_UP } from "./speed_up.js";
import { noteEntering, viewsByNode } from "./views.js";

const SHOWS = {
  [SPEED_UP]: "cache",
  SlipstreamStepTiming: "chart",
  SlipstreamTimingReport: "report",
  SlipstreamTeaCache: "cache",
  SlipstreamCacheDiT: "cache",
  SlipstreamAutoCache: "cache",
  SlipstreamLearnProfile: "learning",
  SlipstreamMeasureFidelity: "fidelity",
  SlipstreamSequenceParallelLoader: "parallel",
  SlipstreamParallelVAELoader: "parallel",
  SlipstreamEncodeCache: "encode",
};
const COMMAND = { id: "Slipstream.SpeedUpWorkflow", label: "Speed up this workflow", icon: "pi pi-bolt", function: () => speedUpWorkflow() };
const REUSED = "Nothing ran with this node in this queue. ComfyUI may have reused an earlier result: change the seed.";
const UNUSED = "This node did nothing, because its MODEL reaches no sampler that runs. Connect it to the sampler's model.";
const DISPLACED = "The sampler ran without this node: a later node took its place.";
const LOST = "The connection to ComfyUI was lost before the end.";
const CHECK_MS = 400; // the page has no event for every edit, or for a switch of tabs

let shown = new Set(); // the panels that hold a result
let latestQueue = null;
let lastLook = "";
let lastTab = null;
let nextFrame = 0;
let handled = Promise.resolve(); // events wait for the server, and must stay in order

function redraw(onlyIfChanged = false) {
  const found = new Map([...viewsByNode(latestQueue)].filter(([node]) => panels.has(node)).map(([node, views]) => [panels.get(node), views]));
  const look = JSON.stringify([...found].map(([panel, views]) => [panel.key, views.map(({ id, statuses }) => [id, statuses])]));
  if (onlyIfChanged && look === lastLook && activeTab() === lastTab) return;
  for (const panel of shown) if (!found.has(panel)) panel.show([]);
  for (const [panel, views] of found) panel.show(views);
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
        await handle(queue, detail);
        redrawSoon();
      })
      .catch((error) => console.warn("Slipstream could not show a result", error));
  });
}

function deliver(add) {
  return (queue, { nodes, run }) => {
    for (const node of nodes) add(Object.assign(resultIn(queue, node), { activity: null }), run);
  };
}

const ourNodes = (queue) => Object.keys(queue.prompt).filter((id) => queue.prompt[id].class_type in SHOWS);

function stop(queue, why) {
  queue.stopped = why;
  queue.hasEnded = true;
  for (const id of ourNodes(queue)) resultIn(queue, id); // so that no older result passes for this one's
}

function fail(queue, { node_id, exception_message }) {
  stop(queue, `This queue ended with an error in ${titleOf(node_id)}.`);
  if (ourNodes(queue).includes(node_id)) resultIn(queue, node_id).error = { message: exception_message.trim(), warning: true };
}

function showRun(queue, message) {
  queue.heard = (queue.heard ?? 0) + 1;
  deliver(addRun)(queue, message);
  for (const id of message.displaced) resultIn(queue, id).error = { message: DISPLACED, warning: true };
}

/** No event proves nothing, so the server is asked for the runs that this page missed. */
async function finish(queue, { prompt_id }) {
  const { runs, unused, plan } = await post(`queue/${prompt_id}`, queue.prompt);
  Object.assign(queue, { hasEnded: true, plan });
  if (runs.length > (queue.heard ?? 0)) {
    for (const { nodes } of runs) for (const id of nodes) resultIn(queue, id).runs = [];
    for (const message of runs) showRun(queue, message);
  }
  for (const id of ourNodes(queue)) {
    const earlier = resultsOf(queue.tab).get(id);
    if (earlier) earlier.activity = null;
    if (unused.includes(id) && !(earlier?.queue === queue && earlier.runs.length)) resultIn(queue, id).error = { message: UNUSED, warning: true };
    else if (!earlier || (earlier.queue !== queue && !earlier.runs.length && !earlier.tallies && !earlier.note)) resultIn(queue, id).note = REUSED;
  }
}

function showOutput(queue, { node, display_node = node, output }) {
  if (output.slipstream_report) setReport(queue, display_node, output.slipstream_report.at(-1));
  else if (output.slipstream_warning) resultIn(queue, display_node).earlyWarning = output.slipstream_warning.at(-1);
  else {
    const [note, earlier] = [output.slipstream_note.at(-1), resultsOf(queue.tab).get(display_node)];
    // ComfyUI repeats a loader's note after every queue, which must not wipe its last runs.
    if (note !== earlier?.note || !earlier.runs.length) Object.assign(resultIn(queue, display_node), { note, activity: null });
  }
}

/** The page would round a value to its widget's step, even one that a Primitive or an old node gives. */
function keepTypedValues(node) {
  for (const { options } of node.widgets ?? []) if (options?.round && options.precision) Object.assign(options, { round: 0, precision: options.precision + 1 });
}

// After a reload in mid-run, steps arrive before `setup`, and the page logs an error for an event that nobody hears.
listen("execution_start", () => {});
listen("slipstream.stages", (queue, stages) => (queue.stages = stages));
listen("slipstream.steps", deliver(addSteps));
listen("slipstream.run", showRun);
listen("slipstream.run", refreshProfiles, ({ run }) => run.learning);
listen("slipstream.encode", deliver(setTally));
listen("slipstream.activity", (queue, { node, text }) => (resultIn(queue, node).activity = text));
listen("executed", showOutput, ({ output }) => output?.slipstream_report || output?.slipstream_note || output?.slipstream_warning);
listen("execution_success", finish);
listen("execution_error", fail);
listen("execution_interrupted", (queue) => stop(queue, "This queue was cancelled before the end."));

app.registerExtension({
  name: "slipstream",
  commands: [COMMAND],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND.id] }],
  setup() {
    const href = new URL("./chart.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    api.addEventListener("promptQueueing", noteQueueing);
    app.canvas.canvas.addEventListener("subgraph-opened", noteEntering);
    api.addEventListener("reconnecting", () => {
      handled = handled.then(() => {
        if (latestQueue && !latestQueue.hasEnded) latestQueue.stopped = LOST;
        redraw();
      });
    });
    setInterval(() => redraw(true), CHECK_MS);
  },
  beforeRegisterVueAppNodeDefs(definitions) {
    // The search puts a name that starts with the word first, and "timing" should find Per-Step Timing.
    const index = definitions.findIndex(({ name }) => name === "SlipstreamTimingReport");
    if (index >= 0) definitions[index] = { ...definitions[index], display_name: "Per-Queue Timing Report" };
  },
  nodeCreated(node) {
    if (node.comfyClass in SHOWS) keepTypedValues(node);
    if (node.comfyClass in SHOWS) panels.set(node, new Panel(node, SHOWS[node.comfyClass]));
    if (node.comfyClass === "SlipstreamAutoCache") refreshProfiles();
    completeIfReplacement(node, (isComplete) => panels.get(node)?.mount(isComplete)).catch((error) => console.warn("Slipstream could not complete a replacement", error));
  },
  loadedGraphNode(node) {
    panels.get(node)?.showStored();
    noteIfMissing(node).catch((error) => console.warn("Slipstream could not look for a replacement", error));
  },
  getCanvasMenuItems: () => [{ content: COMMAND.label, callback: COMMAND.function }],
  getSelectionToolboxCommands: (item) => (holdsSampler(item) ? [COMMAND.id] : []),
  getNodeMenuItems(node) {
    if (node.comfyClass === "SlipstreamAutoCache") return profileMenu(node);
    if (!holdsSampler(node)) return replacementMenu(node);
    return [{ content: COMMAND.label, callback: COMMAND.function }, { content: "Speed up only this node", callback: () => speedUpWorkflow(node) }];
  },
});
