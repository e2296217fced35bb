"""Decides, from the settings and the machines, what each worker holds and what it computes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...models.family import Family
from ...models.shard_plan import ShardPlan
from ...models.twins import modules_at
from ..device_lists import DEFAULT_TIMEOUT
from ..layout import REPLICATED, SHARDED, TENSOR_PARALLEL, WEIGHTS, Layout, choose_layout
from ..messages import Memory, ModelDescription
from ..transport.executor import Rank
from ..weights.tensor_parallel import QUANTISATIONS

WORKING_BLOCKS = 2  # how many whole blocks a rank holds beside its share


@dataclass(frozen=True)
class Settings:
    layout: str = "auto"
    cfg_parallel: bool = False
    timeout: float = DEFAULT_TIMEOUT
    weights: str = REPLICATED

    def check(self, ranks: int) -> None:
        """Raises for settings that cannot work on this many ranks, whatever the model."""
        choose_layout(self.layout, ranks, 1, 1 + self.cfg_parallel)
        if self.weights not in WEIGHTS:
            raise ValueError(f"weights must be one of {WEIGHTS}, not {self.weights!r}.")
        if self.cfg_parallel and self.weights in (SHARDED, TENSOR_PARALLEL) and ranks == 2:
            raise ValueError(
                f"cfg_parallel with {self.weights} weights needs four devices or more: each half "
                "of the devices must hold the whole model. Turn off cfg_parallel."
            )
        if self.weights == TENSOR_PARALLEL and self.layout != "auto":
            raise ValueError(
                f"tensor_parallel divides the layers and not the tokens, so layout "
                f"{self.layout!r} has no part in it. Set layout to 'auto'."
            )


@dataclass(frozen=True)
class Arrangement:
    weights: str  # never "auto"
    whole: Layout  # for a call by itself
    split: Layout | None  # for cond and uncond at once
    size: int  # roughly the bytes of one rank's weights
    note: str = ""

    @property
    def holders(self) -> Layout:
        """The layout by which the weights are held: each of its lanes has the whole model."""
        return self.split or self.whole


@dataclass(frozen=True)
class Machines:
    """The ranks, and the memory that they found."""

    ranks: Sequence[Rank]
    memory: Sequence[Memory]

    def vram(self) -> int | None:
        """Returns the bytes that a rank has for weights on the smallest card, or None on CPUs."""
        sharing = Counter(self.ranks)
        cards = zip(self.ranks, self.memory, strict=True)
        return min(
            (m.vram_for_weights // sharing[r] for r, m in cards if m.vram_for_weights), default=None
        )

    def lack_of_ram(self, for_a_rank: int) -> str | None:
        workers = Counter(rank.host for rank in self.ranks)
        for rank, memory in zip(self.ranks, self.memory, strict=True):
            if (needed := workers[rank.host] * for_a_rank) > memory.free_ram:
                return (
                    f"{workers[rank.host]} workers would need {gigabytes(needed)} of RAM, and "
                    f"{rank.host or 'this machine'} has {gigabytes(memory.free_ram)} free"
                )
        return None


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def arrange(
    settings: Settings, model: ModelDescription, family: Family, plan: ShardPlan, machines: Machines
) -> Arrangement:
    count, hosts = len(machines.ranks), [rank.host for rank in machines.ranks]
    settings.check(count)
    weights, lanes, vram, note = settings.weights, 1 + settings.cfg_parallel, machines.vram(), ""
    too_large = machines.lack_of_ram(ram_needed(REPLICATED, model, 1, vram))
    if vram is not None and model.size > vram:
        too_large = f"a card has room for {gigabytes(vram)} of the model's {gigabytes(model.size)}"
    if weights == "auto":
        weights = SHARDED if too_large else REPLICATED
        note = f"They are sharded because {too_large}." if too_large else ""
        if too_large and count == lanes:
            lanes, note = 1, f"{note} cfg_parallel is off, since one device cannot hold the model."
    elif weights == REPLICATED and too_large:
        note = f"But {too_large}, so try weights 'sharded'."
    if weights == TENSOR_PARALLEL:
        _check_divisible(model, family, plan, count // lanes)
        whole = Layout(lanes, 1, 1, count // lanes)  # at cfg 1 the second lane rests
        return Arrangement(weights, whole, whole if lanes > 1 else None, model.size // whole.tensor)
    if settings.layout == "auto" and weights == REPLICATED and count % 2 == 0:
        lanes = 2  # it exchanges less, so it is faster wherever both halves have as much to do
    whole, split = (
        choose_layout(settings.layout, count, family.attention_heads, n, hosts) for n in (1, lanes)
    )
    size = model.size // (split.lane_size if weights == SHARDED else 1)
    return Arrangement(weights, whole, split if lanes > 1 else None, size, note)


def ram_needed(weights: str, model: ModelDescription, holders: int, vram: int | None) -> int:
    """Estimates one worker's own RAM. The mapped file is shared and reclaimable, so is left out."""
    if weights == REPLICATED:
        return model.converted_size
    share = model.size // holders
    if weights == SHARDED and vram is not None:  # it goes straight to the card
        share = max(0, share - vram)
    return share + WORKING_BLOCKS * model.block_size


def check_ram(
    arrangement: Arrangement, model: ModelDescription, machines: Machines, reserve: float = 0
) -> None:
    """Raises if the workers lack RAM. `reserve` is what each card keeps free for sampling."""
    holders, vram = arrangement.holders.lane_size, machines.vram()
    vram = None if vram is None else max(0, vram - int(reserve))
    if lack := machines.lack_of_ram(ram_needed(arrangement.weights, model, holders, vram)):
        remedy = (
            "Set weights to 'sharded', or use a file that has this weight_dtype already"
            if arrangement.weights == REPLICATED
            else "Free some RAM, or use a smaller file"
        )
        raise ValueError(
            f"Sequence-Parallel Loader cannot load this {gigabytes(model.size)} model with "
            f"{arrangement.weights} weights: {lack}. {remedy}."
        )


def _check_divisible(model: ModelDescription, family: Family, plan: ShardPlan, ranks: int) -> None:
    if others := model.quantisations - QUANTISATIONS:
        raise ValueError(
            f"tensor_parallel cannot divide {' or '.join(sorted(others))} weights, whose scales "
            "span a layer's rows. Set weights to 'sharded', or use an fp8 or unquantised file."
        )
    heads = min(
        getattr(module, name)
        for path, pair in plan.layer_pairs.items()
        for module in modules_at(family.network, path)
        for name in pair.heads
    )
    if heads < ranks:
        raise ValueError(
            f"tensor_parallel cannot divide this model's {heads} key heads among {ranks} devices. "
            "Set weights to 'sharded'."
        )


def common_dtypes(models: Sequence[ModelDescription]) -> tuple[torch.dtype, torch.dtype] | None:
    """Chooses one dtype for weights and one for computing, or None if the cards already agree."""
    if len({(model.weight_dtype, model.compute_dtype) for model in models}) == 1:
        return None
    chosen = [model.compute_dtype for model in models]
    works = [dtype for dtype in chosen if all(dtype in model.possible_dtypes for model in models)]
    compute = min(works, key=lambda dtype: dtype.itemsize, default=torch.float32)
    smallest = min((model.weight_dtype for model in models), key=lambda dtype: dtype.itemsize)
    return smallest if smallest.itemsize < compute.itemsize else compute, compute
