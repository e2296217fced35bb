// Each node's last result, by workflow tab. It lives outside the nodes, which ComfyUI rebuilds on
// undo and on switching tabs, and outside the workflow, where old numbers would travel with the file.

const byTab = new WeakMap();

export function resultsOf(tab) {
  if (!byTab.has(tab)) byTab.set(tab, new Map());
  return byTab.get(tab);
}

/** A node's result of this queue, which replaces that of any earlier one. */
export function resultIn(queue, nodeId) {
  const results = resultsOf(queue.tab);
  if (results.get(nodeId)?.queue !== queue) results.set(nodeId, { queue, runs: [] });
  return results.get(nodeId);
}

export const isFinished = (run) => run.total_ms != null;
const unfinished = (runs) => (runs.length && !isFinished(runs.at(-1)) ? runs.at(-1) : null);

/** After a reload the first steps are missing, so each goes to its own index. */
export function addSteps(result, progress) {
  const earlier = unfinished(result.runs);
  const goesOn = earlier?.sampler_node === progress.sampler_node && earlier.steps.length <= progress.steps[0].index;
  if (!goesOn) result.runs.splice(result.runs.length - Boolean(earlier), 1, { ...progress, steps: [] });
  for (const step of progress.steps) result.runs.at(-1).steps[step.index] = step;
}

export function addRun(result, run) {
  if (unfinished(result.runs)) result.runs.pop();
  result.runs.push(run);
}

export function setTally(result, tally) {
  const others = (result.tallies ?? []).filter(({ node, encoder }) => node !== tally.node || encoder !== tally.encoder);
  result.tallies = [...others, tally].sort((a, b) => b.encoder.localeCompare(a.encoder));
}

export function setReport(queue, nodeId, report) {
  const earlier = resultsOf(queue.tab).get(nodeId);
  const isTimed = Object.values(queue.prompt).some(({ class_type, inputs }) => class_type.startsWith("Slipstream") && (inputs.model || inputs.unet_name));
  if (isTimed && !report.runs.length && earlier?.runs.length) earlier.note = report.note;
  else Object.assign(resultIn(queue, nodeId), { runs: report.runs, tallies: report.encode_caches, note: report.note });
}
