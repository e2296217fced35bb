// The page's Replace Node copies another pack's widgets by position, and as they are. This gives the
// new node the values and links that nodes/other_packs/old_nodes.py works out, and says what was lost.
import { app } from "../../scripts/app.js";
import { allPaths, isOff, linkInto } from "./prompt.js";
import { activeTab, post } from "./queues.js";
import { asOneChange, feed, slotOf } from "./wiring.js";

export const REPLACED = "slipstream_replaced"; // This property holds what the replacement changed.
const answers = new WeakMap(); // For each missing node, it has the promise of its replacement, or of null.
const replacements = new WeakMap(); // It has those that have arrived.
const waiting = new Map(); // It has the new nodes that lack their answer.
const held = new WeakMap(); // For a node that feeds values, it has each with its widget's name or place.
const offered = new WeakSet(); // These tabs have been told of their bypassed nodes.

const titleOfType = (type) => LiteGraph.registered_node_types[type]?.title;

const feedsWidget = (node, slot) => node?.subgraph?.inputs[slot]?.getLinks().some((link) => feedsWidget(node.subgraph.getNodeById(link.target_id), link.target_slot)) ?? node?.inputs[slot]?.widget;

/** A primitive or a subgraph's node has no widget for a missing node, and would drop the file's values. */
function holdValues() {
  for (const node of allPaths().map((path) => path.at(-1))) {
    const names = () => (node.subgraph ? node.subgraph.inputs.filter((_, slot) => feedsWidget(node, slot)).map(({ name }) => name) : [0, 1]);
    const lacksWidgets = node.subgraph ? names().length > node.widgets.length : node.type === "PrimitiveNode" && !node.widgets?.length;
    if (!node.widgets_values || held.has(node) || !lacksWidgets) continue;
    held.set(node, new Map(names().map((name, index) => [name, node.widgets_values[index]])));
    const { serialize } = node;
    node.serialize = () => ({ ...serialize.call(node), ...(held.has(node) && { widgets_values: names().map((name) => held.get(node).get(name)) }) });
  }
}

function restoreValues() {
  if (waiting.size) return;
  const paths = allPaths().filter((path) => held.has(path.at(-1)));
  for (const node of paths.map((path) => path.at(-1)).sort((a, b) => !a.subgraph - !b.subgraph)) {
    if (!node.subgraph) node.onAfterGraphConfigured();
    else if (node.rebuildInputWidgetBindings) node.rebuildInputWidgetBindings();
    else node.configure(node.serialize());
    for (const [index, widget] of (node.widgets ?? []).entries()) widget.value = held.get(node).get(node.subgraph ? widget.name : index) ?? widget.value;
    node.applyToGraph?.(); // A queue that waits has done this for each primitive already.
    const fed = node.subgraph ? allPaths(node.subgraph).map((path) => path.at(-1)) : node.getOutputNodes(0);
    if (!fed?.some((each) => answers.has(each))) held.delete(node);
  }
}

/** Nothing may wait for this: while a workflow loads, ComfyUI can save it under the wrong tab. */
export async function noteIfMissing(node) {
  const { type, widgets_values } = node.last_serialization ?? {};
  if (!type || LiteGraph.registered_node_types[type]) return;
  holdValues();
  const linked = node.inputs.filter(({ name, link }) => link != null && name !== "model").map(({ name }) => name);
  answers.set(node, post("replacement", { type, widgets_values, linked }));
  const replacement = await answers.get(node);
  if (!replacement) return answers.delete(node);
  replacements.set(node, replacement);
  if (!isOff(node) || !node.graph || offered.has(activeTab())) return;
  offered.add(activeTab());
  const detail = `It is bypassed, so ComfyUI does not offer to replace it. Right-click it for "Replace with ${titleOfType(replacement.type)}".`;
  app.extensionManager.toast.add({ severity: "info", summary: `${type} is not installed`, detail, life: 15000 });
}

/** `links` has the old node's links by input name. In `inputs`, a list holds the name of one of those. */
function complete(node, oldType, { inputs, note }, links) {
  for (const [name, value] of Object.entries(inputs)) {
    const [widget, slot] = [node.widgets?.find((each) => each.name === name), slotOf(node, name)];
    if (!Array.isArray(value)) widget && (widget.value = value);
    else if (links[value[0]] && !linkInto(node, slot)) feed(links[value[0]], node, slot);
  }
  restoreValues();
  if (!note) return;
  if (node.type.startsWith("Slipstream")) node.properties[REPLACED] = `This was ${oldType}. ${note}.`;
  else node.title += ` (was ${oldType}. ${note})`;
}

/** Lists where each of a node's links begins. Newer front ends reorder a subgraph's inputs as links change. */
function linksInto(node) {
  const links = node.inputs.map(({ name }, slot) => [name, linkInto(node, slot)]).filter(([, link]) => link);
  return links.map(([name, { id, originIsIoNode, origin_id, origin_slot }]) => [name, { id, originIsIoNode, origin_id, origin_slot, edge: originIsIoNode ? node.graph.inputs[origin_slot] : null }]);
}

/** Takes a node's links off, and returns where each began. */
function unlinked(node) {
  const links = linksInto(node);
  for (const [name] of links) node.disconnectInput(slotOf(node, name));
  return Object.fromEntries(links);
}

/** Replace Node makes the new node inside a change for Undo, and then gives it the old node's id. */
export async function completeIfReplacement(node, redraw) {
  const tracker = activeTab().changeTracker;
  const olds = tracker?.changeCount ? allPaths().map((path) => path.at(-1)).filter((each) => answers.has(each)) : [];
  if (!olds.length) return;
  // Newer front ends take the old node's graph and links away.
  const before = olds.map((old) => ({ old, graph: old.graph, links: linksInto(old) }));
  tracker.beforeChange(); // Undo then takes back both halves at once.
  try {
    await null; // Replace Node ends first.
    const { old, links } = before.find((each) => each.graph === node.graph && each.old.id === node.id) ?? {};
    if (old) await completeWhenAnswered(node, old, leftBehind(node, links), redraw);
  } finally {
    tracker.afterChange();
  }
}

/** A busy server answers late. Until then a queue waits, and the note says what the node lacks. */
function completeWhenAnswered(node, old, links, redraw) {
  const { type, widgets_values } = old.last_serialization;
  node.properties[REPLACED] = `This was ${type}. Its values have not been carried over: ${JSON.stringify(widgets_values ?? [])}.`;
  redraw(false);
  const done = answers.get(old).finally(() => waiting.delete(node)).then((replacement) => {
    delete node.properties[REPLACED];
    if (replacement) complete(node, type, replacement, links);
    redraw(true);
  });
  waiting.set(node, { done, getsALink: Object.values(links).some((link) => !node.graph.getNodeById(link.origin_id)?.applyToGraph) });
  const [first] = node.widgets ?? [];
  if (first) first.serializeValue ??= async () => {
    // A queue has read the links before it gets here, so it would miss one that comes late.
    if ([...waiting.values()].some((each) => each.getsALink)) throw new Error("Replace Node is still waiting for the server. Queue it again.");
    await Promise.allSettled([...waiting.values()].map((each) => each.done));
    return first.value;
  };
  return done;
}

/** The links that Replace Node did not move still name the node's id, so only their start lets go. */
function leftBehind({ graph, inputs }, links) {
  const entries = links.filter(([, link]) => link.id != null && !inputs.some((input) => input.link === link.id));
  for (const [, { id, edge, origin_id, origin_slot }] of entries) {
    const ids = edge?.linkIds ?? graph.getNodeById(origin_id).outputs[origin_slot].links;
    if (ids?.includes(id)) ids.splice(ids.indexOf(id), 1);
    if (graph.getLink(id)) graph.links.delete(id);
  }
  return Object.fromEntries(entries);
}

export function replacementMenu(old) {
  const replacement = replacements.get(old);
  if (!replacement || !isOff(old)) return [];
  const replace = () => {
    const [graph, node] = [old.graph, LiteGraph.createNode(replacement.type)];
    Object.assign(node, { pos: [...old.pos], size: [...old.size], mode: old.mode, title: old.last_serialization.title ?? node.title });
    graph.add(node);
    complete(node, old.last_serialization.type, { ...replacement, inputs: { ...replacement.inputs, model: ["model"] } }, unlinked(old));
    for (const link of (old.outputs[0]?.links ?? []).map((id) => graph.getLink(id))) {
      if (link.targetIsIoNode) graph.outputs[link.target_slot].connect(node.outputs[0], node);
      else node.connect(0, graph.getNodeById(link.target_id), link.target_slot);
    }
    graph.remove(old);
    restoreValues();
  };
  return [{ content: `Replace with ${titleOfType(replacement.type)}`, callback: () => asOneChange(replace) }];
}
