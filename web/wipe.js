// The plain and the fast picture on top of each other, with a line that the pointer moves.
import { element } from "./dom.js";

/** `url` is one picture that holds both side by side, so that two videos stay in step. */
export function wipe(url, { width, height }) {
  const side = (name) => element("div", `slipstream-side slipstream-${name}`, Object.assign(element("img"), { src: url, alt: `${name} result`, draggable: false }));
  const labels = element("div", "slipstream-labels", element("span", "", "Plain"), element("span", "", "Fast"));
  const frame = element("div", "slipstream-frame", side("plain"), side("fast"), element("div", "slipstream-line"), labels);
  frame.style.setProperty("--aspect", width / height);
  let place = 50;
  const moveTo = (percent) => {
    place = Math.max(0, Math.min(100, percent));
    frame.style.setProperty("--place", `${place}%`);
    frame.ariaValueNow = Math.round(place);
  };
  moveTo(place);
  frame.addEventListener("pointermove", (event) => {
    const box = frame.getBoundingClientRect();
    moveTo((100 * (event.clientX - box.left)) / box.width);
  });
  frame.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -5, ArrowRight: 5 }[event.key];
    if (!move) return;
    event.stopPropagation();
    moveTo(place + move);
  });
  Object.assign(frame, { tabIndex: 0, role: "slider", ariaLabel: "Plain on the left, fast on the right" });
  const root = element("div", "slipstream-wipe", frame);
  const gone = element("div", "slipstream-note", "The two pictures are gone, because ComfyUI was restarted. Queue it again.");
  frame.querySelector("img").addEventListener("error", () => root.replaceChildren(gone));
  return root;
}
