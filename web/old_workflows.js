// Before May 2025 the third and last widget of ComfyUI-TeaCache's node was max_skip_steps.
// Replacements copy widgets by position, which would read it as start_percent. This moves it to
// the place that nodes/replacements.py keeps for it.

export function moveOldTeaCacheWidgets(workflow) {
  if (LiteGraph.registered_node_types.TeaCache) return; // that pack is installed, and in charge
  for (const graph of [workflow, ...(workflow.definitions?.subgraphs ?? [])]) {
    for (const node of graph.nodes ?? []) {
      if (node.type !== "TeaCache" || node.widgets_values?.length !== 3) continue;
      const [modelType, threshold, maxSkipSteps] = node.widgets_values;
      node.widgets_values = [modelType, threshold, 0, 1, "cuda", maxSkipSteps];
    }
  }
}
