// Connects the server's events to the panels on Slipstream's nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { completeIfReplacement, noteMissingNodes } from "./old_workflows.js";
import { Panel } from "./panel.js";
import { addRun, addSteps, markAll, resultsOf, setNote, setReport, setTally } from "./results.js";

const SHOWS = {
  SlipstreamStepTiming: "chart",
  SlipstreamTimingReport: "chart",
  SlipstreamTeaCache: "cache",
  SlipstreamCacheDiT: "cache",
  SlipstreamAutoCache: "cache",
  SlipstreamLearnProfile: "learning",
  SlipstreamSequenceParallelLoader: "parallel",
  SlipstreamEncodeCache: "encode",
};
const panels = new WeakMap();
const rootGraph = () => app.rootGraph ?? app.graph;
let running = {};

/** Inside subgraphs an id is a path, such as "12:3". */
function nodeAt(id) {
  let node = { subgraph: rootGraph() };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

function titleOf(id) {
  return `${nodeAt(id)?.title ?? "Sampler"} #${id}`;
}

function redraw() {
  // The instances of a subgraph share their nodes, so one panel may have several results.
  const merged = new Map();
  for (const [id, result] of resultsOf(rootGraph().id)) {
    const panel = panels.get(nodeAt(id));
    const other = merged.get(panel);
    if (!panel || (other && !other.status && result.status)) continue;
    const sameQueue = other?.promptId === result.promptId;
    merged.set(panel, sameQueue ? { ...result, runs: [...other.runs, ...result.runs] } : result);
  }
  for (const [panel, result] of merged) {
    panel.show(result, titleOf);
    panel.fit();
  }
}

function listen(event, handle) {
  api.addEventListener(event, ({ detail }) => {
    if (handle(detail) !== false) redraw();
  });
}

function deliver(add) {
  return ({ workflow_id, nodes, run }) => {
    running.workflowId = workflow_id ?? rootGraph().id;
    for (const node of nodes) add(running.workflowId, node, run);
  };
}

function markStopped({ prompt_id }) {
  markAll((result) => {
    if (result.promptId === prompt_id && result.runs.some((run) => run.total_ms == null)) {
      result.status = "Sampling stopped before the end.";
    }
  });
}

app.registerExtension({
  name: "slipstream",
  setup() {
    const href = new URL("./chart.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    listen("execution_start", () => {
      running = { workflowId: rootGraph().id };
      markAll((result) => (result.status = "From an earlier queue."));
    });
    listen("slipstream.steps", deliver(addSteps));
    listen("slipstream.run", deliver(addRun));
    listen("slipstream.encode", deliver(setTally));
    listen("executed", ({ node, output, prompt_id }) => {
      if (output?.slipstream_report) setReport(running.workflowId, node, output.slipstream_report.at(-1));
      else if (output?.slipstream_note) setNote(running.workflowId, node, prompt_id, output.slipstream_note.at(-1));
      else return false;
    });
    listen("execution_error", markStopped);
    listen("execution_interrupted", markStopped);
  },
  nodeCreated(node) {
    if (node.comfyClass in SHOWS) panels.set(node, new Panel(node, SHOWS[node.comfyClass]));
    completeIfReplacement(node);
  },
  async afterConfigureGraph() {
    redraw();
    await noteMissingNodes(rootGraph());
  },
});
