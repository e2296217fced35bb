// Whether the workflow on show is still the one that a result came from. Both are in saved form.

// ComfyUI changes the widget before one of these after each queue.
const SEED_CONTROLS = ["randomize", "increment", "decrement", "increment-wrap"];

/** A link is a list in the root graph, and an object in a subgraph. */
function sources(graph) {
  const pair = (link) => (Array.isArray(link) ? [link[0], [link[1], link[2]]] : [link.id, [link.origin_id, link.origin_slot]]);
  return new Map((graph.links ?? []).filter(Boolean).map(pair));
}

function describe(graph, keepsSeeds, ids) {
  const [links, byId] = [sources(graph), new Map((graph.nodes ?? []).map((node) => [String(node.id), node]))];
  const wanted = new Set(ids ?? byId.keys());
  const described = {};
  for (const id of wanted) {
    const node = byId.get(id);
    const inputs = (node?.inputs ?? []).filter((input) => input.link != null).map((input) => [input.name, links.get(input.link)]);
    for (const [, source] of inputs) if (source) wanted.add(String(source[0])); // bypassed nodes too
    let values = node?.widgets_values;
    if (node?.type === "SlipstreamSpeedUp") values = values?.slice?.(0, 1); // Its plan is a result, and no setting.
    if (Array.isArray(values) && !keepsSeeds) values = values.map((value, at) => (SEED_CONTROLS.includes(values[at + 1]) ? null : value));
    described[id] = [node?.type, node?.mode, values, inputs];
  }
  return described;
}

function settings(workflow, keepsSeeds, nodeIds) {
  const root = describe(workflow, keepsSeeds, nodeIds?.map((id) => id.split(/[:.]/)[0]));
  const subgraphs = new Map((workflow.definitions?.subgraphs ?? []).map((graph) => [graph.id, graph]));
  const graphs = [root];
  for (const graph of graphs) {
    for (const [type] of Object.values(graph)) {
      if (subgraphs.has(type)) graphs.push(describe(subgraphs.get(type), keepsSeeds));
      subgraphs.delete(type);
    }
  }
  return JSON.stringify(graphs);
}

/** Null, "seed" or "settings", for these nodes and all that leads to them. Without ids, for all. */
export function changeBetween(then, now, nodeIds) {
  const differs = (keepsSeeds) => settings(then, keepsSeeds, nodeIds) !== settings(now, keepsSeeds, nodeIds);
  if (!differs(true)) return null;
  return differs(false) ? "settings" : "seed";
}
