// Edits the graph on the page: links across the edges of subgraphs, and free places for new nodes.
import { linkInto, rootGraph } from "./prompt.js";
import { activeTab } from "./queues.js";

const GAP = 30;

/** Makes all that `edit` does one step for Undo. */
export async function asOneChange(edit) {
  const tracker = activeTab().changeTracker;
  tracker?.beforeChange();
  try {
    edit();
    // ComfyUI would count the new order, and the sizes that Nodes 2.0 measures, as another change.
    for (const graph of [rootGraph(), ...rootGraph().subgraphs.values()]) graph.updateExecutionOrder();
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  } finally {
    tracker?.afterChange();
  }
}

export const slotOf = (node, name) => node.inputs.findIndex((input) => input.name === name);

/** Connects an input to where another link of the same graph starts. `edge` is the subgraph's input that it began at. */
export function feed({ originIsIoNode, origin_id, origin_slot, edge }, node, slot) {
  if (originIsIoNode) (edge ?? node.graph.inputs[origin_slot]).connect(node.inputs[slot], node);
  else node.graph.getNodeById(origin_id).connect(origin_slot, node, slot);
}

function unusedName(slots, name) {
  const names = slots.map((slot) => slot.name);
  return [name, ...names.map((_, index) => `${name}_${index + 1}`)].find((each) => !names.includes(each));
}

/** Gives an input of a node inside a subgraph a slot on the subgraph's node, and returns its index. */
export function exposeInput(node, slot, index = -1) {
  const [subgraph, input, link] = [node.graph, node.inputs[slot], linkInto(node, slot)];
  if (link) return link.originIsIoNode ? link.origin_slot : -1; // Another instance of the subgraph was first.
  const exposed = subgraph.inputs[index] ?? subgraph.addInput(unusedName(subgraph.inputs, input.name), input.type);
  exposed.connect(input, node);
  return subgraph.inputs.indexOf(exposed);
}

/** Connects an output to an input. Both nodes are paths, and may be in any subgraphs. */
export function wire(from, output, to, slot) {
  const [source, target] = [from.at(-1), to.at(-1)];
  const isFromSource = (link) => link?.origin_id === source.id && link.origin_slot === output;
  if (!from.slice(0, -1).every((holder, depth) => holder === to[depth] && depth < to.length - 1)) {
    const [subgraph, given] = [source.graph, source.outputs[output]];
    let exposed = subgraph.outputs.find((each) => isFromSource(each.getLinks()[0]));
    if (!exposed) (exposed = subgraph.addOutput(unusedName(subgraph.outputs, given.name), given.type)).connect(given, source);
    wire(from.slice(0, -1), subgraph.outputs.indexOf(exposed), to, slot);
  } else if (from.length < to.length) {
    const holder = to.at(-2);
    const known = holder.inputs.findIndex((_, each) => holder.graph === source.graph && isFromSource(linkInto(holder, each)));
    const index = exposeInput(target, slot, known);
    if (index >= 0) wire(from, output, to.slice(0, -1), index);
  } else if (!linkInto(target, slot)) source.connect(output, target, slot);
}

export function boxOf({ pos, size, flags }) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  return [pos[0], pos[1] - title, size[0], flags?.collapsed ? title : size[1] + title];
}

export const overlap = (a, b, gap = 0) => [0, 1].every((axis) => a[axis] < b[axis] + b[axis + 2] + gap && b[axis] < a[axis] + a[axis + 2] + gap);

/** A node that saves a picture grows downwards to show it. */
function boxWithPreview(node) {
  const [x, y, width, height] = boxOf(node);
  return [x, y, width, node.constructor.nodeData?.output_node ? Math.max(height, width + 200) : height];
}

/** Adds a node at the free place that is nearest to `neighbour`. No other node moves. */
export function addBeside(neighbour, type) {
  const [graph, node] = [neighbour.graph, LiteGraph.createNode(type)];
  const edges = [graph.inputNode, graph.outputNode].filter(Boolean).map((edge) => [...edge.pos, ...edge.size]);
  const titles = graph.groups.map((group) => [...group.pos, group.size[0], group.titleHeight]);
  const taken = [...graph.nodes.map(boxWithPreview), ...edges, ...titles];
  const [, , ...size] = boxOf(node);
  const own = boxOf(neighbour);
  const starts = (axis) => [own[axis], ...taken.flatMap((box) => [box[axis] + box[axis + 2] + GAP, box[axis] - size[axis] - GAP])];
  const distance = (box) => Math.hypot(...[0, 1].map((axis) => box[axis] + size[axis] / 2 - own[axis] - own[axis + 2] / 2));
  const boxes = starts(0).flatMap((x) => starts(1).map((y) => [x, y, ...size]));
  const [x, y] = boxes.sort((a, b) => distance(a) - distance(b)).find((box) => !taken.some((other) => overlap(box, other, GAP - 1)));
  node.pos = [x, y + LiteGraph.NODE_TITLE_HEIGHT];
  graph.add(node);
  return node;
}
