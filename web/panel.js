// The DOM widget on a Slipstream node. Drawing on the canvas would not survive Nodes 2.0.
import { chartScale, logLine, runChart } from "./chart.js";
import { fidelityCurve } from "./curve.js";
import { element } from "./dom.js";
import { duration } from "./wording.js";

const CHART_HEIGHT = 236;
const CURVE_HEIGHT = 156;
const CHART_WIDTH = 460;
const LINE_HEIGHT = 17;
const MOST_RUNS_WITHOUT_SCROLLING = 3;

const note = (text) => element("div", "slipstream-note", text);

function charts(runs, titleOf) {
  const scale = Math.max(...runs.map(chartScale));
  return runs.flatMap((run) => {
    const cache = run.cache?.name ?? (run.total_ms == null ? "sampling" : "no cache");
    const idle = run.cache && !run.calls_reused ? logLine(run.cache) : null;
    return [runChart(run, `${titleOf(run.sampler_node)} · ${cache}`, scale), idle].filter(Boolean);
  });
}

function messages(runs, titleOf, part) {
  return runs.flatMap((run) => {
    const sampler = titleOf(run.sampler_node);
    if (run.total_ms == null) return note(`${sampler}: ${run.steps.length} steps done…`);
    // Learning turns a cache off, and its line says so.
    const report = run[part] ?? (part === "cache" ? run.learning : null);
    const message = report ? logLine(report) : note("");
    const speedup = part === "cache" && run.calls_reused && run.estimated_speedup ? `, ${run.estimated_speedup.toFixed(2)}× (estimated)` : "";
    message.append(element("div", "", `${sampler}: ${duration(run.total_ms)}${speedup}`));
    return run[part]?.expected?.length ? [fidelityCurve(run[part].expected), message] : message;
  });
}

export class Panel {
  /** `shows` is "chart", or the part of a run whose log line the node shows. */
  constructor(node, shows) {
    this.node = node;
    this.shows = shows;
    this.root = element("div", "slipstream slipstream-widget");
    this.show(null);
    const options = { serialize: false, getMinHeight: () => this.height + 20 };
    // The option keeps it out of the prompt, and the property out of the saved workflow.
    node.addDOMWidget("slipstream_result", "slipstream", this.root, options).serialize = false;
    this.added = false;
    const { onAdded } = node;
    node.onAdded = (...args) => {
      this.added = true;
      return onAdded?.apply(node, args);
    };
    this.fit();
  }

  show(result, titleOf) {
    const runs = result?.runs ?? [];
    const notes = [result?.status, result?.note].filter(Boolean);
    const content = (this.shows === "chart" ? charts : messages)(runs, titleOf, this.shows);
    const tallies = (result?.tallies ?? []).map(logLine);
    this.root.replaceChildren(...(result ? notes : ["Queue the workflow to see the result here."]).map(note), ...tallies, ...content);
    const perLine = Math.max(this.node.size[0], 240) / 7.5;
    const heightOf = (child) => {
      if (child.matches(".slipstream-run")) return CHART_HEIGHT;
      if (child.matches(".slipstream-curve")) return CURVE_HEIGHT;
      return 12 + LINE_HEIGHT * (Math.ceil(child.textContent.length / perLine) + child.childElementCount);
    };
    const height = [...this.root.children].reduce((sum, child) => sum + heightOf(child), 0);
    this.height = Math.min(height, MOST_RUNS_WITHOUT_SCROLLING * CHART_HEIGHT);
    this.root.style.setProperty("--least-height", `${this.height}px`);
    this.wide = ["chart", "learning"].includes(this.shows) && runs.length > 0;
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
