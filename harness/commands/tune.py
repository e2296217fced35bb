"""Try every cache on a workflow, and write out the fastest that meets a fidelity."""

import argparse
import shutil
from pathlib import Path

from ..demo.pretrained import REPOSITORY
from ..errors import HarnessError
from ..graphs.conversion import is_ui_format
from ..runner import PROFILES, check_writable
from ..tune import findings
from ..tune.sweep import Score, Sweep, first_picture
from ..tune.ui_workflow import with_variant
from ..tune.variants import METHODS, PROFILE, SPEED_UP, applied, variants
from ..workflow import read_workflow, write_workflow
from .compare import number
from .connection import add_cluster_flag, add_workflow_flags, batch_servers, count, prepared
from .run import OUTPUT_PARENT

FASTEST, FASTEST_UI = "fastest.json", "fastest_workflow.json"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(
        parser, output="default: slipstream-output/NAME-tune; give it again to resume"
    )
    add_cluster_flag(parser)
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
        help="for nine in ten of the worst output to reach (default: 30)",
    )
    add("--min-ssim", type=number, default=0.0, metavar="X", help="likewise (default: any)")
    add("--method", action="append", choices=METHODS, help="try only this; may be repeated")


def execute(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or OUTPUT_PARENT / f"{flags.workflow.stem}-tune"
    if folder.exists() and any(folder.iterdir()) and not (folder / "trials").is_dir():
        raise HarnessError(
            f"{folder} holds other files than a sweep's. Choose another with --output."
        )
    check_writable(folder)
    methods, profile = flags.method or METHODS, None
    # So that a server that we start keeps the profile here, and not among the user's models.
    with batch_servers(flags, folder / "trials" / PROFILES, one_kind=True) as servers:
        sweep = Sweep(
            servers, prepared(flags, workflow, servers), folder, flags.seeds, flags.timeout
        )
        if PROFILE in methods and (learned := sweep.learn_profile()):
            profile = Path(shutil.copy(learned, folder))
        first = sweep.learn_speed_up(flags.min_psnr) if SPEED_UP in methods else []
        scores = sweep.scores(first + [v for v in variants(sweep.profile) if v.method in methods])
        best = findings.fastest(scores, flags.min_psnr, flags.min_ssim, sweep.timing_noise)
        info = servers.object_info
    for name in (FASTEST, FASTEST_UI):
        (folder / name).unlink(missing_ok=True)  # an earlier sweep's, for another fidelity
    model = "the tiny demo model" if flags.demo_models else flags.workflow.stem
    if flags.pretrained:
        model = f"real weights, {REPOSITORY}"
    _report(sweep, scores, folder, model, flags.seeds)
    goal = f"{flags.min_psnr:g} dB and SSIM {flags.min_ssim:g}"
    if best is None:
        raise HarnessError(
            f"Nothing reached {goal} any faster. The figures are in {folder}\n"
            f"Nothing helps, because {findings.why_nothing_helps(scores)}"
        )
    write_workflow(folder / FASTEST, applied(sweep.plain, best.variant, info))
    print(f"\nFastest at {goal}: {best.variant}, {best.speedup:.2f}x.")
    print(f"The workflow in API format is {folder / FASTEST}")
    if best.variant.method == PROFILE:
        print(f"It needs the profile {profile}: copy that into ComfyUI's models/slipstream.")
    if is_ui_format(workflow := read_workflow(flags.workflow, prefer_ui=True)):
        try:
            write_workflow(folder / FASTEST_UI, with_variant(workflow, best.variant, info))
            print(f"Your own workflow with that change is {folder / FASTEST_UI}")
        except HarnessError as error:
            print(f"Make the change in your own workflow by hand: {error}")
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
    if uncached := first_picture(sweep.baselines[0]):
        pictures.contact_sheet(uncached, scores).save(folder / "contact_sheet.png")
