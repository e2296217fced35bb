"""What may go into a speed-up, and whether the work that was skipped can explain one."""

from collections.abc import Mapping, Sequence
from typing import Any

Run = Mapping[str, Any]  # It is a run's report. Older files lack some of the fields.
CLOCK_NOISE = 1.1


def sampling_ms(run: Run) -> float:
    """Leaves out the warm-up, in which kernels are chosen and weights may still be loading."""
    return float(run["total_ms"] - (run.get("warmup_ms") or 0))


def with_sampling_alone(
    stages: Mapping[str, float], runs: Sequence[Run], fields: Sequence[str]
) -> dict[str, float]:
    """Moves these of the runs' times out of denoising, though the sampler's node spent them."""
    times = dict(stages)
    for field in fields if "denoising" in times else ():
        moved = min(times["denoising"], sum(run.get(field) or 0 for run in runs))
        stage = "other" if field == "extra_ms" else "loading"
        times |= {stage: times.get(stage, 0) + moved, "denoising": times["denoising"] - moved}
    return times


def work_of(runs: Sequence[Run]) -> dict[str, float]:
    """Counts the model calls that were `done`, with any trials, and those of `plain` sampling."""
    done = 0.0
    for run in runs:
        learners = (run.get(slot) or {} for slot in ("cache", "learning"))
        counted = (each for each in learners if each.get("plain_evaluations"))
        trials = sum(each["extra_evaluations"] / each["plain_evaluations"] for each in counted)
        done += run["calls"] * (1 / work_ratio([run]) + trials)
    plain = sum(run["calls"] for run in runs)
    return {"done": round(done, 2), "plain": plain, "ratio": round(plain / done, 3) if done else 1}


def work_ratio(runs: Sequence[Run]) -> float:
    """Returns how many times less the runs computed than they would have with no cache."""
    done = [
        (run["blocks_run"] or 0) / run["blocks_total"]
        if run.get("blocks_total")
        else 1 - run["calls_reused"] / max(run["calls"], 1)
        for run in runs
    ]
    return 1 / max(min(done), 1e-9)  # The best run bounds them all, whatever each one's share.


def doubt_about(speedup: float, less_work: float) -> str | None:
    if speedup <= CLOCK_NOISE * less_work:
        return None
    return (
        f"Skipping explains at most {less_work:.2f}x of the {speedup:.2f}x, so something else "
        "slowed the plain run."
    )
