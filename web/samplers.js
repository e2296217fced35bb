// Finds samplers in a prompt by the types that nodes take and give, so that any pack's fit.
import { isLink, upstream } from "./prompt.js";

export const schemaOf = (node) => LiteGraph.registered_node_types[node?.class_type]?.nodeData ?? {};
const gives = (node, ...types) => (schemaOf(node).output ?? []).some((type) => types.includes(type));

export const inputsOf = (node) => ({ ...schemaOf(node).input?.required, ...schemaOf(node).input?.optional });

/** The name of the node's first linked input of this type. */
export const inputOfType = (node, type) => Object.entries(inputsOf(node)).find(([name, [kind]]) => kind === type && isLink(node.inputs[name]))?.[0];

/** The nodes that lead to an output. ComfyUI runs no other. */
export function runningNodes(prompt) {
  const outputs = Object.keys(prompt).filter((id) => schemaOf(prompt[id]).output_node);
  return [...upstream(prompt, outputs)].filter((id) => prompt[id]);
}

/** Whether it samples with its MODEL, or hands that to a sampler inside a guider. */
export function samplesWithModel(node) {
  const redraws = inputOfType(node, "VAE") && inputOfType(node, "CONDITIONING") && gives(node, "IMAGE"); // Detailers do.
  return Boolean(inputOfType(node, "MODEL") && (gives(node, "LATENT", "GUIDER") || redraws));
}

/** This node, and those that take what it gives, the nearest first. `follows` sees each link's type. */
export function downstream(prompt, id, follows = () => true) {
  const found = new Set([id]);
  for (const source of found) {
    const leads = (value) => isLink(value) && value[0] === source && follows(schemaOf(prompt[source]).output?.[value[1]]);
    for (const [other, node] of Object.entries(prompt)) if (Object.values(node.inputs).some(leads)) found.add(other);
  }
  return [...found];
}

/** The `{ id, input }` at which a VAE decodes what this sampler or guider makes. A picture's comes before a sound's. */
export function decoderOf(prompt, id) {
  const isLatent = (type) => ["LATENT", "GUIDER", "*", "COMFY_MATCHTYPE_V3"].includes(type);
  const users = downstream(prompt, id, isLatent).filter((key) => inputOfType(prompt[key], "VAE") && (gives(prompt[key], "IMAGE") || !gives(prompt[key], "LATENT", "CONDITIONING")));
  const found = users.find((key) => gives(prompt[key], "IMAGE", "VIDEO")) ?? users[0];
  const vaeOf = (key) => prompt[key].inputs[inputOfType(prompt[key], "VAE")];
  // Some packs' samplers hand the VAE on, and taking it from behind the sampler would make a circle.
  let user = found;
  while (user && vaeOf(user) && upstream(prompt, [vaeOf(user)[0]]).has(id)) user = vaeOf(user)[0];
  return user && vaeOf(user) && { id: user, input: inputOfType(prompt[user], "VAE"), givesPictures: gives(prompt[found], "IMAGE", "VIDEO") };
}

/** Why a node that gives a MODEL has no run in a queue. `cached` holds the nodes that ComfyUI did not run again. */
export function whyIdle(prompt, id, cached) {
  const running = new Set(runningNodes(prompt));
  const users = downstream(prompt, id, (type) => !["SIGMAS", "LATENT", "IMAGE", "CLIP"].includes(type));
  const samplers = users.filter((key) => running.has(key) && gives(prompt[key], "LATENT", "IMAGE"));
  if (gives(prompt[id], "MODEL") && !samplers.length) return "This node did nothing, because its MODEL reaches no sampler that runs. Connect it to the sampler's model.";
  if (!gives(prompt[id], "MODEL") || samplers.every((key) => cached.includes(key))) return null;
  return "The sampler ran without this node: a later node took its place, or a switch chose another model.";
}
