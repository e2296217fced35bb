// A whole queue as one bar.
import { element } from "./dom.js";
import { duration } from "./wording.js";

const NAMES = { loading: "Loading", text_encoding: "Text", denoising: "Sampling", decoding: "Decoding", saving: "Saving", other: "The rest" };

export function queueBar({ stages_ms, extra_ms, speedup, is_measured, loaded_again }) {
  const stages = Object.entries(stages_ms).filter(([, ms]) => ms > 0);
  const total = stages.reduce((sum, [, ms]) => sum + ms, 0);
  const part = (stage) => element("span", `slipstream-stage slipstream-${stage}`);
  const parts = stages.map(([stage, ms]) => {
    const node = Object.assign(part(stage), { title: NAMES[stage] });
    node.style.flexGrow = node.dataset.ms = ms;
    node.dataset.stage = stage;
    return node;
  });
  const legend = stages.map(([stage, ms]) => element("span", "", part(stage), `${NAMES[stage]} ${duration(ms)}`));
  const ratio = speedup == null ? "" : `, ${speedup.toFixed(2)}× end to end (${is_measured ? "measured" : "estimated"})`;
  const notes = [
    extra_ms > 0.05 * total && `Of the rest, ${duration(extra_ms)} went on planning, learning or measuring.`,
    loaded_again.length && `Loaded again, since ComfyUI had unloaded it: ${loaded_again.join(", ")}.`,
  ];
  return element(
    "div",
    "slipstream-queue",
    element("div", "slipstream-title", `The whole queue: ${duration(total)}${ratio}`),
    element("div", "slipstream-stages", ...parts),
    element("div", "slipstream-legend", ...legend),
    ...notes.filter(Boolean).map((text) => element("div", "", text)),
  );
}
