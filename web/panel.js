// The DOM widget on a Slipstream node. Drawing on the canvas would not survive Nodes 2.0.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chartScale, logLine, runChart } from "./chart.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { activeTab } from "./queues.js";
import { isFinished, resultsOf } from "./results.js";
import { SPEED_UP, forgetButton, keepPlan, storedCurves } from "./speed_up.js";
import { wipe } from "./wipe.js";
import { duration } from "./wording.js";

const HEIGHTS = { "slipstream-run": 236, "slipstream-curve": 156, "slipstream-wipe": 300 };
const CHART_WIDTH = 460;
const LINE_HEIGHT = 17;
const LARGEST_HEIGHT = 760; // beyond which the panel scrolls
let panelsMade = 0;

const note = (text) => element("div", "slipstream-note", text);

function charts({ runs, isStopped }, titleOf) {
  const scale = Math.max(...runs.map(chartScale));
  return runs.flatMap((run) => {
    const unfinished = isStopped ? "stopped" : "sampling";
    const cache = isFinished(run) ? (run.cache?.name ?? "no cache") : unfinished;
    const idle = run.cache && !run.calls_reused ? logLine(run.cache) : null;
    return [runChart(run, `${titleOf(run.sampler_node)} · ${cache}`, scale), idle].filter(Boolean);
  });
}

function messages({ runs, isStopped, activity }, titleOf, part) {
  return runs.flatMap((run) => {
    const sampler = titleOf(run.sampler_node);
    if (!isFinished(run) && isStopped) return note(`${sampler} stopped after ${run.steps.length} steps.`);
    if (!isFinished(run)) return activity ? [] : note(`${sampler}: ${run.steps.length} steps done…`);
    // Learning turns a cache off, and its line says so.
    const report = run[part] ?? (part === "cache" ? run.learning : null);
    const message = report ? logLine(report) : note("");
    const speedup = part === "cache" && run.calls_reused && run.estimated_speedup ? `, ${run.estimated_speedup.toFixed(2)}× (estimated)` : "";
    message.append(element("div", "", part === "fidelity" ? sampler : `${sampler}: ${duration(run.total_ms)}${speedup}`));
    const { expected, file } = run[part] ?? {};
    if (file) return [wipe(api.apiURL(`/view?${new URLSearchParams({ filename: file.filename, type: file.type })}`), file), message];
    return expected?.length ? [fidelityCurve(expected), message] : message;
  });
}

export class Panel {
  /** `shows` is "chart", or the part of a run whose log line the node shows. */
  constructor(node, shows) {
    this.node = node;
    this.shows = shows;
    this.key = panelsMade++;
    this.root = element("div", "slipstream slipstream-widget");
    this.stored = []; // These curves show while there is no result.
    this.fill(null);
    // In the properties panel the front end would draw it as an input, and take that one's size.
    const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => this.height + 20 };
    // The option keeps it out of the prompt, and the property out of the saved workflow.
    node.addDOMWidget("slipstream_result", "slipstream", this.root, options).serialize = false;
    this.root.addEventListener("wheel", (event) => this.zoom(event), { passive: false });
    this.added = false;
    const { onAdded } = node;
    node.onAdded = (...args) => {
      this.added = true;
      return onAdded?.apply(node, args);
    };
    this.fit();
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
      if (!this.view) this.show(null);
    };
    storedCurves(this.node).then(showCurves, (error) => console.warn("Slipstream could not show a curve", error));
  }

  forgotten() {
    const results = resultsOf(activeTab());
    for (const id of [...results.keys()]) if (id.split(":").at(-1) === String(this.node.id)) results.delete(id);
    this.stored = [];
    this.show(null);
  }

  show(view, titleOf) {
    this.view = view;
    if (view && this.node.comfyClass === SPEED_UP) keepPlan(this.node, view.runs);
    this.fill(view, titleOf);
    this.fit();
  }

  fill(view, titleOf) {
    const notes = view ? [...view.statuses, view.note, !view.isStopped && view.activity] : ["Queue the workflow to see the result here."];
    const content = view ? (this.shows === "chart" ? charts : messages)(view, titleOf, this.shows) : [...this.stored];
    const forget = this.node.comfyClass === SPEED_UP && forgetButton(this.node, () => this.forgotten());
    if (forget) content.push(forget);
    this.root.replaceChildren(...notes.filter(Boolean).map(note), ...(view?.tallies ?? []).map(logLine), ...content);
    this.root.classList.toggle("slipstream-stale", Boolean(view?.isStale));
    this.wide = content.some((child) => child.className in HEIGHTS);
    const perLine = Math.max(this.node.size[0], this.wide ? CHART_WIDTH : 240) / 7.5;
    const heightOf = (child) => HEIGHTS[child.className] ?? 12 + LINE_HEIGHT * (Math.ceil(child.textContent.length / perLine) + child.childElementCount);
    this.height = Math.min([...this.root.children].reduce((sum, child) => sum + heightOf(child), 0), LARGEST_HEIGHT);
    this.root.style.setProperty("--least-height", `${this.height}px`);
  }

  /** Grows the node to its content, and never shrinks what the user has sized. */
  fit() {
    // A node that replaces a missing one is never "added", which is what mounts a DOM widget.
    if (this.node.graph && !this.added) this.node.onAdded(this.node.graph);
    const [width, height] = this.node.size;
    const wanted = [Math.max(width, this.wide ? CHART_WIDTH : 0), Math.max(height, this.node.computeSize()[1])];
    if (wanted[0] === width && wanted[1] === height) return;
    this.node.setSize(wanted);
    this.node.setDirtyCanvas(true, true);
  }
}
