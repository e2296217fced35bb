// What the page would queue now, and how that differs from what it queued before.
// `app.graphToPrompt` cannot be asked on a timer: it makes some widgets upload files or draw lots.
import { app } from "../../scripts/app.js";

const MUTED = 2;
export const BYPASSED = 4;
const SEED_CONTROLS = ["fixed", "randomize", "increment", "decrement", "increment-wrap"];

export const rootGraph = () => app.rootGraph ?? app.graph;
export const isOff = (node) => node.mode === MUTED || node.mode === BYPASSED;
export const isLink = (value) => Array.isArray(value) && value.length === 2 && typeof value[0] === "string";
export const idOf = (path) => path.map((node) => node.id).join(":");

/** Every node, as its path: the subgraph nodes that hold it from the outside in, and then itself. */
export function allPaths(graph = rootGraph(), outer = []) {
  return graph.nodes.flatMap((node) => [[...outer, node], ...(node.subgraph ? allPaths(node.subgraph, [...outer, node]) : [])]);
}

/** The path of an id such as "12:3". It ends in undefined if there is no such node. */
export function pathOf(id) {
  let node = { subgraph: rootGraph() };
  return String(id).split(":").map((part) => (node = node?.subgraph?.getNodeById(part)));
}

export const titleOf = (id) => `${pathOf(id).at(-1)?.title ?? "Sampler"} #${id}`;

/** Use Everywhere draws no links. It lists the ones that it will add to a prompt. */
export function linkInto(node, slot) {
  if (node.inputs[slot]?.link != null) return node.graph.getLink(node.inputs[slot].link);
  const isThere = (id) => node.graph.getNodeById(id)?.mode === 0;
  const sent = node.graph.extra?.ue_links?.find((each) => String(each.downstream) === String(node.id) && each.downstream_slot === slot && isThere(each.controller));
  const origin = sent && node.graph.getNodeById(sent.upstream);
  return origin ? { origin_id: origin.id, origin_slot: sent.upstream_slot } : null;
}

/** Follows an input to `{ link }` or `{ widget }`, past subgraphs' edges, reroutes and bypassed nodes. */
function sourceOf(path, slot) {
  const [node, outer] = [path.at(-1), path.slice(0, -1)];
  const link = linkInto(node, slot);
  if (!link) return node.subgraph && node.inputs[slot] ? { widget: node.getWidgetFromSlot(node.inputs[slot]) } : {};
  return link.originIsIoNode ? sourceOf(outer, link.origin_slot) : originOf(outer, link);
}

function originOf(outer, link) {
  const node = link && (outer.at(-1)?.subgraph ?? rootGraph()).getNodeById(link.origin_id);
  if (!node || node.mode === MUTED) return {};
  const [path, slot] = [[...outer, node], link.origin_slot];
  if (node.mode === BYPASSED) {
    const fits = (input) => input && LiteGraph.isValidConnection(input.type, node.outputs[slot].type);
    return sourceOf(path, fits(node.inputs[slot]) ? slot : node.inputs.findIndex(fits));
  }
  if (node.subgraph) return originOf(path, node.subgraph.outputs[slot]?.getLinks()[0]);
  if (!node.isVirtualNode) return { link: [idOf(path), slot] };
  // A Get node of KJNodes may find its Set in an outer graph, and raises an alert if it is asked and finds none.
  if (node.findSetter && !node.findSetter(node.graph)) return {};
  const far = node.resolveVirtualOutput?.(slot);
  const farPath = far && allPaths().find((each) => each.at(-1) === far.node);
  if (farPath) return originOf(farPath.slice(0, -1), { origin_id: far.node.id, origin_slot: far.slot });
  const passed = node.getInputLink(slot);
  if (!passed) return { widget: node.widgets?.[0] }; // It is a primitive node.
  return passed.originIsIoNode ? sourceOf(outer, passed.origin_slot) : originOf(outer, passed);
}

const controlOf = (widget) => widget?.linkedWidgets?.find((other) => SEED_CONTROLS.includes(other.value))?.value;

/** The prompt's nodes by execution id. `controls` names the inputs that ComfyUI can change after a queue. */
export function wouldQueue() {
  const prompt = {};
  for (const path of allPaths()) {
    const node = path.at(-1);
    if (node.isVirtualNode || path.some(isOff)) continue;
    const [inputs, controls] = [{}, {}];
    const take = (name, widget) => {
      inputs[name] = typeof widget.value === "object" ? JSON.stringify(widget.value) : widget.value;
      controls[name] = controlOf(widget) ?? controls[name];
    };
    for (const widget of node.widgets ?? []) if (widget.options?.serialize !== false) take(widget.name, widget);
    node.inputs.forEach(({ name }, slot) => {
      const { link, widget } = sourceOf(path, slot);
      if (link) [inputs[name], controls[name]] = [link, undefined];
      else if (widget) take(name, widget);
    });
    prompt[idOf(path)] = { class_type: node.comfyClass, inputs, controls };
  }
  return prompt;
}

/** These nodes, and all that leads to them. */
function upstream(prompt, ids) {
  const found = new Set(ids);
  for (const id of found) for (const value of Object.values(prompt[id]?.inputs ?? {})) if (isLink(value)) found.add(value[0]);
  return found;
}

/**
 * "seed" or "settings" for each input that differs, among these nodes and all that leads to them.
 * `then` is the page at the press of Run. Seeds come from `queued`, since one press may queue several.
 */
export function changes(queued, then, now, ids) {
  return [...upstream(then, ids)].flatMap((id) => {
    if (!now[id] || now[id].class_type !== then[id]?.class_type) return ["settings"];
    const { inputs, controls } = now[id];
    // Some widgets, such as Painter's, take a new value while the prompt is made.
    const before = (name) => (controls[name] ? [queued] : [queued, then]).map((each) => JSON.stringify(each[id]?.inputs[name]));
    const names = Object.keys({ ...(then[id].controls && then[id].inputs), ...inputs });
    const differing = names.filter((name) => !before(name).includes(JSON.stringify(inputs[name])));
    return differing.map((name) => ((controls[name] ?? "fixed") === "fixed" ? "settings" : "seed"));
  });
}
