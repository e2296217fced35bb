// The page's Replace Node copies another pack's widgets by position, and as they are. Once the
// user has accepted it, this gives the new node the values that nodes/other_packs/old_nodes.py works out.
import { api } from "../../scripts/api.js";

const replacements = new WeakMap(); // for each graph, by node id

export async function noteMissingNodes(root) {
  for (const graph of [root, ...(root.subgraphs?.values() ?? [])]) {
    const found = new Map();
    replacements.set(graph, found);
    for (const node of graph.nodes) {
      const { type, widgets_values } = node.last_serialization ?? {};
      if (!type || LiteGraph.registered_node_types[type]) continue;
      const body = JSON.stringify({ type, widgets_values });
      const answer = await api.fetchApi("/slipstream/replacement", { method: "POST", body });
      const replacement = answer.ok && (await answer.json());
      if (replacement) found.set(String(node.id), { ...replacement, oldType: type });
    }
  }
}

/** A replacement has the old node's id, which it gets just after it is made. */
export function completeIfReplacement(node) {
  setTimeout(() => {
    const found = node.graph && replacements.get(node.graph);
    const replacement = found?.get(String(node.id));
    if (!replacement || replacement.type !== node.type) return;
    found.delete(String(node.id));
    for (const widget of node.widgets ?? []) {
      if (widget.name in replacement.inputs) widget.value = replacement.inputs[widget.name];
    }
    if (replacement.note) node.title = `${node.constructor.title} (was ${replacement.oldType}: ${replacement.note})`;
    node.setDirtyCanvas(true, true);
  });
}
