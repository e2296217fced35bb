// The fidelity that nine pictures in ten keep at each speed-up.
import { element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const [WIDTH, HEIGHT, SIDE, TOP, BOTTOM] = [400, 130, 34, 20, 34];

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

/** From a value to its place between `start` and `end`. */
function scale(values, start, end) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return (value) => start + (end - start) * (high > low ? (value - low) / (high - low) : 0.5);
}

export function fidelityCurve(expected, name) {
  // The points are spaced evenly, since their labels would crowd at the slow end.
  const speedups = expected.map((point) => point.speedup);
  const place = scale([0, expected.length - 1], SIDE, WIDTH - SIDE);
  const x = (speedup) => place(speedups.indexOf(speedup));
  const y = scale(expected.map((point) => point.tenth_percentile), HEIGHT - BOTTOM, TOP);
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Expected fidelity at each speed-up" });
  svg.append(
    shape("line", { x1: 0, x2: WIDTH, y1: HEIGHT - 20, y2: HEIGHT - 20 }),
    shape("polyline", { points: expected.map((point) => `${x(point.speedup)},${y(point.tenth_percentile)}`).join(" ") }),
  );
  for (const { speedup, psnr: mean, tenth_percentile: psnr } of expected) {
    const dot = shape("circle", { cx: x(speedup), cy: y(psnr), r: 4 });
    dot.append(shape("title", {}, `The mean is ${mean.toFixed(0)} dB`));
    svg.append(
      dot,
      shape("text", { x: x(speedup), y: y(psnr) - 8 }, `${Math.trunc(psnr)} dB`),
      shape("text", { x: x(speedup), y: HEIGHT - 5 }, `${speedup}×`),
    );
  }
  return element("div", "slipstream-curve", element("div", "slipstream-title", `${name ? `${name}: n` : "N"}ine pictures in ten keep this, at each speed-up`), svg);
}
