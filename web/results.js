// The last result of each node. It lives outside the nodes, which ComfyUI rebuilds on undo and
// on switching tabs, and outside the workflow, where old numbers would travel with the file.

const byWorkflow = new Map();

export function resultsOf(workflowId) {
  if (!byWorkflow.has(workflowId)) byWorkflow.set(workflowId, new Map());
  return byWorkflow.get(workflowId);
}

/** The result of this queue for a node, which replaces that of any earlier queue. */
function current(workflowId, nodeId, promptId) {
  const results = resultsOf(workflowId);
  if (results.get(nodeId)?.promptId !== promptId) results.set(nodeId, { promptId, runs: [] });
  return results.get(nodeId);
}

const unfinished = (runs) => (runs.length && runs.at(-1).total_ms == null ? runs.at(-1) : null);

export function addSteps(workflowId, nodeId, progress) {
  const { runs } = current(workflowId, nodeId, progress.prompt_id);
  if (unfinished(runs)) runs.at(-1).steps.push(...progress.steps);
  else runs.push({ ...progress, steps: [...progress.steps] });
}

export function addRun(workflowId, nodeId, run) {
  const { runs } = current(workflowId, nodeId, run.prompt_id);
  if (unfinished(runs)) runs.pop();
  runs.push(run);
}

export function setTally(workflowId, nodeId, tally) {
  const result = current(workflowId, nodeId, tally.prompt_id);
  const others = (result.tallies ?? []).filter(({ node, encoder }) => node !== tally.node || encoder !== tally.encoder);
  result.tallies = [...others, tally].sort((a, b) => b.encoder.localeCompare(a.encoder));
}

export function setReport(workflowId, nodeId, report) {
  const earlier = resultsOf(workflowId).get(nodeId);
  if (!report.runs.length && earlier?.runs.length) earlier.note = report.note;
  else Object.assign(current(workflowId, nodeId, report.prompt_id), { runs: report.runs, tallies: report.encode_caches, note: report.note });
}

export function setNote(workflowId, nodeId, promptId, note) {
  current(workflowId, nodeId, promptId).note = note;
}

/** Calls `mark` on the results of every workflow. */
export function markAll(mark) {
  for (const results of byWorkflow.values()) results.forEach(mark);
}
