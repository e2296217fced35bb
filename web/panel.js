// The DOM widget on a Slipstream node. Drawing on the canvas would not survive Nodes 2.0.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chartScale, logLine, runChart } from "./chart.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { REPLACED } from "./old_workflows.js";
import { allPaths, idOf, titleOf } from "./prompt.js";
import { activeTab } from "./queues.js";
import { isFinished, resultsOf } from "./results.js";
import { SPEED_UP, buttons, storedCurves } from "./speed_up.js";
import { queueBar } from "./stages.js";
import { wipe } from "./wipe.js";
import { duration } from "./wording.js";

// A new node has room for its result. After that only the user sizes it, and what does not fit scrolls.
const ROOM = { report: [520, 520], chart: [460, 290], fidelity: [460, 430], learning: [460, 330], [SPEED_UP]: [460, 350], other: [380, 150] };
const LEAST_HEIGHT = 40;
const CHARACTER = [7, 17]; // They are its width and height.
const wipes = new WeakMap(); // by file. A picture that the page holds outlives ComfyUI's temp folder.
export const panels = new WeakMap(); // by node
let panelsMade = 0;

const note = (text) => element("div", "slipstream-note", text);
const samplerOf = (run) => titleOf(run.display_node ?? run.sampler_node);

function charts({ runs, isStopped }) {
  const scale = Math.max(...runs.map(chartScale));
  return runs.map((run) => {
    const unfinished = isStopped ? "stopped" : "sampling";
    const cache = isFinished(run) ? (run.cache?.name ?? "no cache") : unfinished;
    return runChart(run, `${samplerOf(run)} · ${cache}`, scale);
  });
}

function messages({ runs, isStopped, activity }, part) {
  return runs.flatMap((run) => {
    const sampler = samplerOf(run);
    if (!isFinished(run) && isStopped) return note(`${sampler} stopped ${activity ? "in the runs that follow its picture" : `after ${run.steps.length} steps`}.`);
    if (!isFinished(run)) return activity ? [] : note(`${sampler}: ${run.steps.length} steps done…`);
    // Learning turns a cache off, and its line says so.
    const report = run[part] ?? (part === "cache" ? run.learning : null);
    const message = report ? logLine(report) : note("");
    const speedup = part === "cache" && run.calls_reused && run.estimated_speedup ? `, ${run.estimated_speedup.toFixed(2)}× (estimated)` : "";
    message.append(element("div", "", part === "fidelity" ? sampler : `${sampler}: ${duration(run.total_ms)}${speedup}`));
    return message;
  });
}

function pictures({ runs }, part) {
  return runs.flatMap((run) => {
    const { expected, file } = run[part] ?? {};
    if (file && !wipes.has(file)) wipes.set(file, wipe(api.apiURL(`/view?${new URLSearchParams({ filename: file.filename, type: file.type })}`), file));
    return wipes.get(file) ?? (expected?.length ? fidelityCurve(expected, runs.length > 1 && samplerOf(run)) : []);
  });
}

/** Words come before pictures, so that a small node shows what matters most. */
function contentOf(view, shows) {
  const finished = view.runs.filter(isFinished);
  if (shows !== "chart" && shows !== "report") return [...messages(view, shows), ...pictures(view, shows)];
  // A report stands for a Speed Up that is out of sight in a subgraph, and both kinds say why a cache did nothing.
  const speaks = (run) => run.cache && (!run.calls_reused || (shows === "report" && run.cache.name === "Speed Up"));
  const { stages, hasEnded, stopped } = view.queue;
  const bar = shows === "report" && stages && hasEnded && !stopped ? [queueBar(stages)] : [];
  return [...messages({ runs: finished.filter(speaks) }, "cache"), ...bar, ...charts(view)];
}

function section(view, shows) {
  const notes = [view.heading, ...view.statuses, view.note, !view.isStopped && view.activity].filter(Boolean).map(note);
  const lines = [view.error, !view.runs.some(isFinished) && view.earlyWarning, ...(view.tallies ?? [])].filter(Boolean).map(logLine);
  const content = [...lines, ...contentOf(view, shows)];
  for (const child of content) child.classList.toggle("slipstream-stale", view.isStale);
  return [...notes, ...content];
}

export class Panel {
  /** `shows` is "chart", "report", or the part of a run whose log line the node shows. */
  constructor(node, shows) {
    this.node = node;
    this.shows = shows;
    this.key = panelsMade++;
    this.root = element("div", "slipstream slipstream-widget");
    this.stored = []; // These curves show while there is no result.
    this.show([]);
    // In the properties panel the front end would draw it as an input, and take that one's size.
    const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => LEAST_HEIGHT + 20 };
    // The option keeps it out of the prompt, and the property out of the saved workflow.
    node.addDOMWidget("slipstream_result", "slipstream", this.root, options).serialize = false;
    this.root.addEventListener("wheel", (event) => this.zoom(event), { passive: false });
    const { onAdded } = node;
    node.onAdded = (...args) => {
      queueMicrotask(() => this.show(this.views)); // By then it has its properties.
      return onAdded?.apply(node, args);
    };
    const [width, height] = ROOM[node.comfyClass] ?? ROOM[shows] ?? ROOM.other;
    node.setSize([width, node.computeSize()[1] - LEAST_HEIGHT + height]);
  }

  /** A node that replaces a missing one is never "added", which is what mounts a DOM widget. */
  mount(isComplete) {
    const { node } = this;
    node.onAdded(node.graph);
    // It has the old node's size, in which the list of what was not kept would be cut off.
    const lines = Math.ceil((CHARACTER[0] * (node.properties[REPLACED]?.length ?? 0)) / (node.size[0] - 40));
    if (isComplete && lines) node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1] + lines * CHARACTER[1])]);
  }

  /** As over the rest of the node, unless the panel has something to scroll. */
  zoom(event) {
    if (this.root.scrollHeight > this.root.clientHeight + 1 && !event.ctrlKey) return;
    event.preventDefault();
    app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
  }

  /** This does not hold up the loading of the workflow. */
  showStored() {
    if (this.node.comfyClass !== SPEED_UP) return;
    const showCurves = (curves) => {
      this.stored = curves;
      this.show(this.views);
    };
    storedCurves(this.node).then(showCurves);
  }

  /** A button of one Speed Up acts on all of the workflow's. */
  changed(isForgotten) {
    const results = resultsOf(activeTab());
    for (const path of allPaths().filter((each) => each.at(-1).type === SPEED_UP)) {
      const panel = panels.get(path.at(-1));
      if (isForgotten) results.delete(idOf(path));
      if (isForgotten) [panel.stored, panel.views] = [[], []];
      panel.show(panel.views);
    }
  }

  /** A node has several views where several instances of its subgraph have run. */
  show(views) {
    this.views = views;
    const content = views.length ? views.flatMap((view) => section(view, this.shows)) : [note("Queue the workflow to see the result here."), ...this.stored];
    const replaced = this.node.properties?.[REPLACED];
    const finished = views.find(({ runs }) => runs.some(isFinished))?.queue;
    const row = this.node.comfyClass === SPEED_UP && buttons(this.node, finished, (isForgotten) => this.changed(isForgotten));
    const { scrollTop } = this.root;
    this.root.replaceChildren(...[replaced && note(replaced), ...content, row].filter(Boolean));
    this.root.scrollTop = scrollTop;
  }
}
