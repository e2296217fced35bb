// Builds the comparison page from its data. html.py inlines this after the modules it imports.
import { chartScale, runChart } from "../../web/chart.js";
import { element } from "../../web/dom.js";

const { verdict, failures, times, notes, sides, pairs } = JSON.parse(document.getElementById("data").textContent);
const commonScale = Math.max(...sides.flatMap((side) => side.runs.map(chartScale)));

const tableRow = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

function sideCharts({ name, runs, note }) {
  const charts = runs.map((run) => runChart(run, `${run.title} · ${run.cache?.name ?? "no cache"}`, commonScale));
  const empty = runs.length ? null : (note ?? "No sampler was timed: add Per-Step Timing.");
  return element("div", "", element("h3", "", name), element("div", "slipstream", ...charts, empty));
}

function media(file, index) {
  if (!file) return element("div", "", "missing");
  const tag = file.kind.split("/")[0].replace("image", "img");
  const options = tag === "img" ? { alt: sides[index].name } : { controls: true, loop: tag === "video" };
  return element("figure", "", Object.assign(element(tag), { src: file.src, ...options }), element("figcaption", "", sides[index].name));
}

document.querySelector("main").append(
  element("h2", "", verdict[0]),
  ...failures.map((text) => element("p", "slipstream-message slipstream-warning", `FAILED: ${text}`)),
  ...verdict.slice(1).map((text) => element("p", "", text)),
  times[1].length ? element("table", "", tableRow("th", times[0]), ...times[1].map((cells) => tableRow("td", cells))) : "",
  ...notes.map((text) => element("p", "", text)),
  element("div", "sides", ...sides.map(sideCharts)),
  ...pairs.flatMap(({ label, figures, files }) => [
    element("h3", "", `${label} · PSNR ${figures[0]} · SSIM ${figures[1]}`),
    element("div", "sides", ...files.map(media)),
  ]),
);
