// Offers the profiles that exist. The input stays text, since a workflow may name one that is missing.
import { api } from "../../scripts/api.js";

let names = []; // A menu is built at once, so they are fetched beforehand.

export async function refreshProfiles() {
  const answer = await api.fetchApi("/slipstream/profiles").catch(() => null);
  if (answer?.ok) names = await answer.json();
}

export function profileMenu(node) {
  const choose = (name) => () => {
    node.widgets.find((widget) => widget.name === "profile").value = name;
    node.setDirtyCanvas(true, true);
  };
  return names.map((name) => ({ content: `Use the profile ${name}`, callback: choose(name) }));
}
