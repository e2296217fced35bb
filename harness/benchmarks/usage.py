"""The share of the official templates' use that the Sequence-Parallel Loader serves.

A template has no weights, so its model is known by the file's name. It counts as served if the
loader has a plan for each of its diffusion models, and takes every node that changes a MODEL.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from ...runtime.models.registry import FAMILIES
from ..console import markdown_table
from ..errors import HarnessError

TARGET = 0.7
FILE_NAMES = {  # by family; the first that matches
    "Qwen-Image 2.1": r"qwen_image_2\.1",
    "MiniMax H3": r"minimax_h3|fasth3",
    "LTX-2": r"ltx-2",
    "LTX-Video": r"ltx-video",
    "Qwen-Image": r"qwen_image|firered-image",
    "Krea 2": r"krea2",
    "Lumina2": r"z_image|netayume",
    "Wan": r"wan2[._][12]|wan21|humo|chrono_edit",
    "FLUX.2": r"flux-?2",
    "FLUX.1": r"flux\.?1-",
    "Chroma": r"chroma",
    "HunyuanVideo": r"hunyuan_video",
}
LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader")
HELPERS = re.compile(r"sam3|sdpose|rt_detr")  # they come through those loaders, and sample nothing
# They stay in the host or go to the workers as data. Any other node counts as refused.
TAKEN = re.compile(
    r"LoraLoader(ModelOnly)?|ComfySwitchNode|ModelSampling\w+|MiniMaxH3SigmaShift|ScaleROPE"
    r"|CFG(Norm|Override|ZeroStar)|RescaleCFG|SkipLayerGuidanceDiT(Simple)?|ContextWindowsManual"
    r"|DifferentialDiffusion|LatentApplyOperationCFG|TemporalScoreRescaling"
)
Node = dict[str, Any]


def local_sampling_templates(folder: Path) -> Iterator[tuple[int, list[Node]]]:
    """Yields the usage count and the active nodes of each template that samples locally."""
    if not (folder / "index.json").is_file():
        raise HarnessError(f"{folder} has no index.json, so it is not the templates' folder.")
    index = json.loads((folder / "index.json").read_bytes())
    for name, entry in {t["name"]: t for group in index for t in group["templates"]}.items():
        workflow = json.loads((folder / f"{name}.json").read_bytes())
        subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
        ids = {graph["id"] for graph in subgraphs}
        nodes = [node for graph in (workflow, *subgraphs) for node in graph["nodes"]]
        nodes = [node for node in nodes if not node.get("mode") and node["type"] not in ids]
        if entry.get("openSource", True) and any("Sampler" in node["type"] for node in nodes):
            yield entry.get("usage", 0), nodes


def _family(file: str) -> str:
    matches = (name for name, pattern in FILE_NAMES.items() if re.search(pattern, file, re.I))
    return next(matches, "another model")


def _changes_a_model(node: Node) -> bool:
    sides = (node.get(side) or () for side in ("inputs", "outputs"))
    return all(any(socket["type"] == "MODEL" for socket in side) for side in sides)


def verdict(nodes: list[Node]) -> tuple[str, bool]:
    """Returns a template's family and True, or what keeps the loader from it and False."""
    files = [str(node["widgets_values"][0]) for node in nodes if node["type"] in LOADERS]
    families = sorted({_family(file) for file in files if not HELPERS.search(file)})
    planned = {family.name for family in FAMILIES if family.shard_plan}
    if unserved := [name for name in families or ["another model"] if name not in planned]:
        return unserved[0], False
    if any(_changes_a_model(node) and not TAKEN.fullmatch(node["type"]) for node in nodes):
        return "a node that patches the model", False
    return families[0], True


def run_benchmark(folder: Path | None) -> bool:
    folder = folder or Path(str(resources.files("comfyui_workflow_templates_json")), "templates")
    use: Counter[tuple[str, bool]] = Counter()
    templates = list(local_sampling_templates(folder))
    for usage, nodes in templates:
        use[verdict(nodes)] += usage
    total = sum(use.values())
    rows = [
        [name, "yes" if ok else "no", f"{n / total:.1%}"] for (name, ok), n in use.most_common()
    ]
    print(markdown_table(["Model, or what is in the way", "Served", "Share of use"], rows))
    share = sum(n for (_, served), n in use.items() if served) / total
    print(f"\nServed: {share:.1%} of the use of {len(templates)} local sampling templates.")
    return share >= TARGET
