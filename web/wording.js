// A timing report's numbers and codes, as words.

export const STATES = { computed: "computed", partial: "partly reused", reused: "reused" };

const REASONS = {
  scheduled_reuse: "by the SCM mask",
  scheduled_compute: "by the SCM mask",
  forecast: "as a forecast",
  request_changed: "cfg, the conditioning or a patch changed",
  forecast_missed: "the skipped steps before it were then computed",
  computed_late: "afterwards, during a later step",
  fallback: "after an unforeseen sigma",
  other_cache: "by another cache",
  disabled: "cache off",
  warmup: "warm-up",
  no_history: "nothing to reuse yet",
  last_step: "last step",
  outside_window: "outside start and end",
  skip_limit: "limit on skips",
  out_of_range: "outside the polynomial's range",
  hooks_not_called: "out of the cache's reach",
  outside_guider: "out of the cache's reach",
  unsupported_model: "unsupported model",
};

const short = (number) => String(Number(number.toPrecision(3)));

const percent = (share) => `${Math.round(100 * share)}%`;

export function duration(ms) {
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${short(ms)} ms`;
}

function describeCall(call) {
  const parts = [REASONS[call.reason]];
  if (call.distance != null && call.threshold == null) {
    parts.push(`its forecast missed by ${short(100 * call.distance)}%`);
  } else if (call.distance != null) {
    const sign = call.distance < call.threshold ? "<" : "≥";
    parts.push(`distance ${short(call.distance)} ${sign} threshold ${call.threshold}`);
  }
  if (call.blocks_total != null) parts.push(`${call.blocks_run} of ${call.blocks_total} blocks`);
  const verdict = call.reused ? "reused" : "computed";
  return `${call.conditioning || "call"}: ${[verdict, ...parts].filter(Boolean).join(", ")}`;
}

export function describeStep(run, step) {
  const parts = [`${run.unit} ${step.index + 1}`, duration(step.ms)];
  if (step.sigma != null) parts.push(`sigma ${short(step.sigma)}`);
  if (step.communication_share != null) parts.push(`${percent(step.communication_share)} communication`);
  if (step.index === 0 && run.warmup_ms >= 1) parts.push(`${duration(run.warmup_ms)} of it warm-up`);
  return [parts.join(" · "), ...step.calls.map(describeCall)].join("\n");
}

/** Label and value pairs. A run in progress has no total, memory or speed-up yet. */
export function figures(run) {
  if (!run.steps[0] && run.total_ms == null) return [["At step", `${run.steps.length} of ${run.planned_steps}`]]; // after a reload
  const count = (state) => run.steps.filter((step) => step.state === state).length;
  const partly = count("partial") ? `, ${count("partial")} partly` : "";
  const total = run.total_ms ?? run.steps.reduce((sum, step) => sum + step.ms, 0);
  const rows = [
    [run.total_ms == null ? "So far" : "Total time", duration(total)],
    [run.unit === "step" ? "Steps saved" : "Evaluations saved", `${count("reused")} of ${run.steps.length}${partly}`],
  ];
  if (run.peak_memory) {
    // Under dynamic VRAM, ComfyUI keeps the weights outside torch's count.
    const label = run.peak_memory.kind === "process_rss" ? "Peak RAM" : "Peak torch VRAM";
    const bytes = run.parallel ? Math.max(...run.parallel.peak_memory_bytes) : run.peak_memory.bytes;
    rows.push([run.parallel ? `${label}, a worker` : label, `${(bytes / 1e9).toFixed(2)} GB`]);
  }
  if (run.parallel) rows.push(["Communication", percent(run.parallel.communication_share)]);
  const measured = run.measured_speedup ?? (run.fidelity?.baseline_reused ? null : run.fidelity?.speedup);
  const speedup = measured ?? run.estimated_speedup;
  if (speedup != null) {
    rows.push([`Speed-up, ${measured == null ? "estimated" : "measured"}`, `${speedup.toFixed(2)}×`]);
  }
  return rows;
}
