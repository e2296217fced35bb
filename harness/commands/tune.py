"""Try every cache on a workflow, and write out the fastest that meets a fidelity."""

import argparse
import json
from pathlib import Path

from ..demo.pretrained import REPOSITORY
from ..errors import HarnessError
from ..tune import findings
from ..tune.sweep import Score, Sweep, first_picture
from ..tune.variants import METHODS, applied, variants
from ..workflow import read_workflow
from .compare import number
from .connection import add_workflow_flags, connected, count, prepared
from .run import OUTPUT_PARENT


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(
        parser, output="default: slipstream-output/NAME-tune; give it again to resume"
    )
    add = parser.add_argument
    add(
        "--seeds",
        type=count,
        default=3,
        help="how many, counting up from the workflow's (default: 3)",
    )
    add(
        "--min-psnr",
        type=number,
        default=30.0,
        metavar="DB",
        help="the mean to reach (default: 30)",
    )
    add(
        "--min-ssim", type=number, default=0.0, metavar="X", help="the mean to reach (default: any)"
    )
    add("--method", action="append", choices=METHODS, help="try only this; may be repeated")


def execute(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or OUTPUT_PARENT / f"{flags.workflow.stem}-tune"
    if folder.exists() and any(folder.iterdir()) and not (folder / "trials").is_dir():
        raise HarnessError(
            f"{folder} holds other files than a sweep's. Choose another with --output."
        )
    with connected(flags) as client:
        sweep = Sweep(client, prepared(flags, workflow, client), folder, flags.seeds, flags.timeout)
        scores = sweep.scores([v for v in variants() if v.method in (flags.method or METHODS)])
        best = findings.fastest(scores, flags.min_psnr, flags.min_ssim)
        fastest = folder / "fastest.json"
        fastest.unlink(missing_ok=True)  # an earlier sweep's, for another fidelity
        if best is not None:
            prompt = applied(sweep.plain, best.variant, client.object_info)
            fastest.write_text(json.dumps(prompt, indent=1), encoding="utf-8")
    model = "the tiny demo model" if flags.demo_models else flags.workflow.stem
    if flags.pretrained:
        model = f"real weights, {REPOSITORY}"
    _report(sweep, scores, folder, model, flags.seeds)
    goal = f"{flags.min_psnr:g} dB and SSIM {flags.min_ssim:g}"
    if best is None:
        raise HarnessError(f"Nothing reached {goal}. The figures are in {folder}")
    print(f"\nFastest at {goal}: {best.variant}, {best.speedup:.2f}x. The workflow is {fastest}")
    return 0


def _report(sweep: Sweep, scores: list[Score], folder: Path, model: str, seeds: int) -> None:
    from ..tune import pictures  # matplotlib is slow to import

    run = sweep.baselines[0].runs[0]
    sampling = f"{run['settings']['sampler']}, {run['settings']['steps']} steps"
    title = f"{run['model']['type']} ({model}), {sampling}, "
    title += f"on {run['device']['name']}; mean of {seeds} seeds"
    left_out = [f"{method} was left out. {why}" for method, why in sweep.left_out.items()]
    text = "\n\n".join(
        [title, findings.scores_table(scores), findings.margins_table(scores), *left_out]
    )
    print(text)
    (folder / "results.md").write_text(text + "\n", encoding="utf-8")
    pictures.plot(scores, title).savefig(folder / "plot.png", dpi=110)
    pictures.contact_sheet(first_picture(sweep.baselines[0]), scores).save(
        folder / "contact_sheet.png"
    )
