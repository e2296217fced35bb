// "Speed up this workflow": puts Speed Up last on the MODEL of each sampler or guider.
import { app } from "../../scripts/app.js";
import { allPaths, idOf, isLink, isOff, pathOf, titleOf, upstream, wouldQueue } from "./prompt.js";
import { decoderOf, downstream, inputOfType, inputsOf, runningNodes, samplesWithModel, schemaOf } from "./samplers.js";
import { SPEED_UP } from "./speed_up.js";
import { addBeside, asOneChange, boxOf, exposeInput, feed, linkInto, overlap, slotOf, wire } from "./wiring.js";

const REPORT = "SlipstreamTimingReport";
const BYPASSED = 4;
const WITHOUT_A_PLAN = ["dpm_fast", "dpm_adaptive"];
// Caches of KV pairs or of text are exact, and stay.
const CACHE = /(Tea|Mag|Easy|Lazy|FB|FirstBlock|Deep|Auto)Cache|CacheDiT|WanCacheOptimizer|TaylorSeer/;

/** The nodes that a sampler's MODEL passes through, the last first. A switch has several. */
function modelChain(prompt, id) {
  const found = new Set([prompt[id].inputs[inputOfType(prompt[id], "MODEL")][0]]);
  const isModel = (value) => isLink(value) && ["MODEL", "*", "COMFY_MATCHTYPE_V3"].includes(schemaOf(prompt[value[0]]).output?.[value[1]]);
  for (const key of found) for (const value of Object.values(prompt[key]?.inputs ?? {})) if (isModel(value)) found.add(value[0]);
  return [...found].filter((key) => prompt[key]);
}

/** What to do for one sampler or guider, or in `why` the reason to leave it. */
function taskFor(prompt, id) {
  const [chain, decoder] = [modelChain(prompt, id), decoderOf(prompt, id)];
  const has = (type) => chain.some((key) => prompt[key].class_type === type);
  // An instance of a subgraph that was off the first time has the node, but not yet its VAE.
  const lacksVae = prompt[chain[0]]?.class_type === SPEED_UP && !prompt[chain[0]].inputs.vae;
  if (has(SPEED_UP) && !lacksVae) return { id, why: "has Speed Up already", isHarmless: true };
  if (has("SlipstreamLearnProfile")) return { id, why: "is learning a profile, which turns every speed-up off" };
  if (WITHOUT_A_PLAN.includes(prompt[id].inputs.sampler_name)) return { id, why: `uses ${prompt[id].inputs.sampler_name}, whose steps cannot be forecast` };
  if (!decoder) return { id, why: "makes a latent that no VAE decodes, so fidelity cannot be measured" };
  return { id, decoder, caches: chain.filter((key) => CACHE.test(prompt[key].class_type)) };
}

function samplersThatAreOff(prompt) {
  const isSampler = (node) => !node.subgraph && node.inputs?.some(({ type }) => type === "MODEL") && node.outputs?.some(({ type }) => type === "LATENT" || type === "GUIDER");
  const paths = allPaths().filter((path) => isSampler(path.at(-1)) && !(prompt[idOf(path)] && samplesWithModel(prompt[idOf(path)])));
  const why = (path) => (path.some(isOff) ? "is bypassed or muted. Run this again when it is on" : "has no MODEL connected");
  return paths.map((path) => ({ id: idOf(path), why: why(path), isHarmless: true }));
}

/** Samplers that have one source for their MODEL, and one VAE, share a node. */
function insert(prompt, { id, decoder }, made) {
  const [path, decoderPath] = [pathOf(id), pathOf(decoder.id)];
  const [sampler, vae] = [path.at(-1), prompt[decoder.id].inputs[decoder.input]];
  const slot = slotOf(sampler, inputOfType(prompt[id], "MODEL"));
  const link = linkInto(sampler, slot);
  let node = !link.originIsIoNode && sampler.graph.getNodeById(link.origin_id);
  if (node?.type !== SPEED_UP || isOff(node)) { // Another instance of this subgraph may have been first.
    const key = JSON.stringify([idOf(path.slice(0, -1)), link.origin_id, link.origin_slot, vae]);
    if (!made.has(key)) feed(link, made.set(key, addBeside(sampler, SPEED_UP)).get(key), 0);
    (node = made.get(key)).connect(0, sampler, slot);
  }
  const own = [...path.slice(0, -1), node];
  if (idOf(decoderPath.slice(0, -1)) !== idOf(path.slice(0, -1))) wire(pathOf(vae[0]), vae[1], own, 1);
  else if (!linkInto(node, 1)) feed(linkInto(decoderPath.at(-1), slotOf(decoderPath.at(-1), decoder.input)), node, 1);
  return own;
}

/** Each subgraph gets one `fidelity`, for all the Speed Ups inside it. */
function showFidelity(paths) {
  const exposed = new Map();
  for (const path of paths) {
    let slot = slotOf(path.at(-1), "fidelity");
    for (const node of path.slice(1).reverse()) exposed.set(node.graph, (slot = exposeInput(node, slot, exposed.get(node.graph))));
  }
  // ComfyUI makes room for a new widget when it next loads the workflow, so it is done here, where neighbours can give way.
  for (const node of new Set(paths.flatMap((path) => path.slice(0, -1)))) growDown(node, node.computeSize()[1] - node.size[1]);
}

function growDown(node, by) {
  if (by <= 0) return;
  const moved = new Map([[node, boxOf(node)]]);
  for (const [, box] of moved) {
    const below = [box[0], box[1] + box[3], box[2], by];
    for (const other of node.graph.nodes) if (!moved.has(other) && other.pos[1] > box[1] && overlap(below, boxOf(other))) moved.set(other, boxOf(other));
  }
  for (const other of moved.keys()) if (other !== node) other.pos = [other.pos[0], other.pos[1] + by];
  node.setSize([node.size[0], node.size[1] + by]);
}

/** A subgraph's node can hold no panel, so a Timing Report beside it shows the result. */
function showResults(ids) {
  const before = wouldQueue();
  for (const id of ids.toSorted((a, b) => upstream(before, [b]).size - upstream(before, [a]).size)) {
    const prompt = wouldQueue();
    const after = downstream(prompt, id);
    if (after.some((key) => !key.includes(":") && prompt[key].class_type === REPORT)) continue;
    const [holder] = pathOf(id);
    const isInside = (key) => key.startsWith(`${holder.id}:`);
    const links = after.flatMap((key) => Object.entries(prompt[key].inputs).filter(([, value]) => isLink(value) && after.includes(value[0])).map(([name, link]) => ({ key, name, link })));
    const results = links.filter(({ link }) => schemaOf(prompt[link[0]]).output?.[link[1]] !== "GUIDER");
    // Before a switch, a report would make ComfyUI run the branch that was not chosen.
    const lazy = links.findLast(({ key, name }) => inputsOf(prompt[key])[name]?.[1]?.lazy);
    const link = lazy ? [lazy.key, 0] : (results.find(({ key, link }) => isInside(link[0]) && !isInside(key)) ?? results.at(-1)).link;
    wire(pathOf(link[0]), link[1], [addBeside(holder, REPORT)], 0);
  }
}

/** Moves the view if it does not show these nodes, so that it has them and what feeds them. */
function bringIntoView(nodes) {
  const { ds, visible_area: view } = app.canvas;
  const isShown = (box) => [0, 1].every((axis) => box[axis] >= view[axis] && box[axis] + box[axis + 2] <= view[axis] + view[axis + 2]);
  app.canvas.setDirty(true, true);
  if (nodes.map(boxOf).every(isShown)) return;
  const boxes = [...nodes, ...nodes.map((node) => node.getInputNode(0))].filter(Boolean).map(boxOf);
  const start = [0, 1].map((axis) => Math.min(...boxes.map((box) => box[axis])));
  const size = [0, 1].map((axis) => Math.max(...boxes.map((box) => box[axis] + box[axis + 2])) - start[axis]);
  ds.fitToBounds([...start, ...size], { zoom: 0.85 });
}

async function mayReplace(caches) {
  const message = "Two caches cannot work on one model. Bypass these, and put Speed Up in their place?";
  return app.extensionManager.dialog.confirm({ title: "Speed up this workflow", message, itemList: caches.map(titleOf) });
}

function tell(done, left) {
  const reasons = Map.groupBy(left, ({ why }) => why);
  const lines = [...reasons].map(([why, tasks]) => `${tasks.map(({ id }) => titleOf(id)).join(", ")} ${why}.`);
  if (done.length) lines.unshift(`Speed Up is on ${done.map(({ id }) => titleOf(id)).join(", ")}. It learns the model as you queue new seeds, and says what it has saved.`);
  if (done.some(({ decoder }) => !decoder.givesPictures)) lines.push("Where there is no picture, fidelity is measured on the latent.");
  if (!lines.length) lines.push("This workflow has no sampler that takes a MODEL.");
  const summary = done.length ? "Speed Up was added" : "Nothing was changed";
  app.extensionManager.toast.add({ severity: done.length ? "success" : "info", summary, detail: lines.join("\n"), life: 15000 });
}

/** With `only`, which is a node, it leaves every sampler that is neither that node nor inside it nor guided by it. */
export async function speedUpWorkflow(only) {
  // Other packs may add links as a prompt is made, but only those on the page can be edited.
  const prompt = wouldQueue();
  const running = runningNodes(prompt);
  const nodeOf = (id) => pathOf(id).at(-1);
  const isChosen = (id) => !only || downstream(prompt, id, (type) => type === "GUIDER").some((key) => pathOf(key).includes(only));
  const samplers = Object.keys(prompt).filter((id) => samplesWithModel(prompt[id]));
  const unused = (id) => ({ id, why: "leads to no output, so it never runs", isHarmless: true });
  const all = [...samplers.map((id) => (running.includes(id) ? taskFor(prompt, id) : unused(id))), ...samplersThatAreOff(prompt)];
  // The instances of a subgraph share its nodes, so they get Speed Up together or not at all.
  const instancesOf = ({ id }) => all.filter((other) => nodeOf(other.id) === nodeOf(id));
  const tasks = all.filter((task) => instancesOf(task).some(({ id }) => isChosen(id)));
  const caches = [...new Set(tasks.flatMap((task) => task.caches ?? []))];
  if (caches.length && !(await mayReplace(caches))) for (const task of tasks) if (task.caches?.length) task.why = "keeps its cache";
  for (const task of tasks) if (instancesOf(task).some(({ why, isHarmless }) => why && !isHarmless)) task.why ??= "shares its subgraph with a sampler that was left";
  const done = tasks.filter(({ why }) => !why);
  const before = new Set(app.canvas.graph.nodes);
  if (done.length) await asOneChange(() => {
    for (const id of done.flatMap((task) => task.caches)) nodeOf(id).mode = BYPASSED;
    const made = new Map();
    const hidden = done.map((task) => insert(prompt, task, made)).filter((path) => path.length > 1);
    showFidelity(hidden);
    showResults(done.map(({ id }) => id).filter((id) => id.includes(":")));
  });
  bringIntoView(app.canvas.graph.nodes.filter((node) => !before.has(node)));
  tell(done, tasks.filter(({ why }) => why));
}

export function holdsSampler(node) {
  const takes = (each) => each.outputs?.some(({ type }) => ["LATENT", "GUIDER"].includes(type)) && each.inputs?.some(({ type }) => ["MODEL", "GUIDER"].includes(type));
  return node.subgraph ? allPaths(node.subgraph).some((path) => takes(path.at(-1))) : Boolean(takes(node));
}
