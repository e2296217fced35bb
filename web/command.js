// "Speed up this workflow": makes the edits that nodes/wiring.py asks for.
import { app } from "../../scripts/app.js";
import { BYPASSED, allPaths, idOf, isOff, linkInto, pathOf, titleOf, wouldQueue } from "./prompt.js";
import { post } from "./queues.js";
import { SPEED_UP } from "./speed_up.js";
import { addBeside, asOneChange, boxOf, exposeInput, feed, overlap, slotOf, wire } from "./wiring.js";

let running = null;
const nodeOf = (id) => pathOf(id).at(-1);

function samplersThatAreOff(prompt, only) {
  const isSampler = (node) => !node.subgraph && slotOf(node, "model") >= 0 && holdsSampler(node);
  const paths = allPaths().filter((path) => isSampler(path.at(-1)) && !prompt[idOf(path)]?.inputs.model && (!only || path.includes(only)));
  return paths.map((path) => ({ id: idOf(path), why: path.some(isOff) ? "is bypassed or muted. Run this again when it is on" : "has no MODEL connected" }));
}

/** Samplers that have one source for their MODEL, and one VAE, share a node. */
function insert(prompt, { id, input, decoder, vae_input }, made) {
  const [path, decoderPath] = [pathOf(id), pathOf(decoder)];
  const [sampler, vae] = [path.at(-1), prompt[decoder].inputs[vae_input]];
  const slot = slotOf(sampler, input);
  const link = linkInto(sampler, slot);
  let node = !link.originIsIoNode && sampler.graph.getNodeById(link.origin_id);
  if (node?.type !== SPEED_UP) { // Another instance of this subgraph may have been first.
    const key = JSON.stringify([idOf(path.slice(0, -1)), link.origin_id, link.origin_slot, vae]);
    if (!made.has(key)) feed(link, made.set(key, addBeside(sampler, SPEED_UP)).get(key), 0);
    (node = made.get(key)).connect(0, sampler, slot);
  }
  node.mode = 0;
  const own = [...path.slice(0, -1), node];
  if (idOf(decoderPath.slice(0, -1)) !== idOf(path.slice(0, -1))) wire(pathOf(vae[0]), vae[1], own, 1);
  else if (!linkInto(node, 1)) feed(linkInto(decoderPath.at(-1), slotOf(decoderPath.at(-1), vae_input)), node, 1);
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
  const lines = [...new Set(left.map(({ id, why }) => `${titleOf(id)} ${why}.`))];
  if (done.length) lines.unshift(`Speed Up is on ${[...new Set(done.map(({ id }) => titleOf(id)))].join(", ")}. It learns the model as you queue new seeds, and says what it has saved.`);
  if (done.some((task) => !task.gives_pictures)) lines.push("Where there is no picture, fidelity is measured on the latent.");
  if (!lines.length) lines.push("This workflow has no sampler that takes a MODEL.");
  const summary = done.length ? "Speed Up was added" : "Nothing was changed";
  app.extensionManager.toast.add({ severity: done.length ? "success" : "info", summary, detail: lines.join("\n"), life: 15000 });
}

/** With `only`, which is a node, it leaves every sampler that is neither that node nor inside it nor guided by it. */
export function speedUpWorkflow(only) {
  // A second press must not plan its edits from the graph as it was before the first one's.
  return (running ??= edit(only).finally(() => (running = null)));
}

async function edit(only) {
  const paths = allPaths();
  const off = paths.filter((path) => path.at(-1).type === SPEED_UP && path.at(-1).mode === BYPASSED);
  for (const path of off) path.at(-1).mode = 0;
  const prompt = wouldQueue();
  for (const path of off) path.at(-1).mode = BYPASSED;
  const places = Object.fromEntries(paths.map((path) => [idOf(path), `${path.at(-1).graph.id} ${path.at(-1).id}`]));
  const asked = { prompt, places, off: off.map(idOf), only: only && paths.filter((path) => path.includes(only)).map(idOf) };
  let tasks = await post("wiring", asked);
  const caches = [...new Set(tasks.flatMap((task) => (task.why ? [] : task.caches)))];
  if (caches.length && !(await mayReplace(caches))) tasks = await post("wiring", { ...asked, keeps_caches: true });
  const done = tasks.filter(({ why }) => !why);
  const before = new Set(app.canvas.graph.nodes);
  if (done.length) await asOneChange(() => {
    for (const id of done.flatMap((task) => task.caches)) nodeOf(id).mode = BYPASSED;
    for (const { turn_on } of done) if (turn_on) nodeOf(turn_on).mode = 0;
    const made = new Map();
    showFidelity(done.flatMap((task) => (task.turn_on ? [] : [insert(prompt, task, made)])).filter((path) => path.length > 1));
    for (const { id, report } of done) if (report) wire(pathOf(report[0]), report[1], [addBeside(pathOf(id)[0], "SlipstreamTimingReport")], 0);
    // Nodes 2.0 resizes nodes as they come into view, which must be part of this change.
    bringIntoView(app.canvas.graph.nodes.filter((node) => !before.has(node)));
  });
  tell(done, [...tasks.filter(({ why }) => why), ...samplersThatAreOff(prompt, only)]);
}

export function holdsSampler(node) {
  const isBundle = (each) => each.outputs?.some(({ type }) => type === "MODEL") && !each.widgets?.length;
  const takes = (each) => !isBundle(each) && each.outputs?.some(({ type }) => ["LATENT", "GUIDER"].includes(type)) && each.inputs?.some(({ type }) => ["MODEL", "GUIDER"].includes(type));
  return node.subgraph ? allPaths(node.subgraph).some((path) => takes(path.at(-1))) : Boolean(takes(node));
}
