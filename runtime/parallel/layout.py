"""How ranks divide a sample."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

LAYOUTS = ("auto", "ulysses", "ring", "hybrid")
REPLICATED, SHARDED, TENSOR_PARALLEL = "replicated", "sharded", "tensor_parallel"
WEIGHTS = ("auto", REPLICATED, SHARDED, TENSOR_PARALLEL)
# The share of the work that tensor parallelism divides. Norms, modulation and launches repeat.
# On CPUs it was 0.3 to 0.6 near the length from which two ranks gain.
DIVIDED_SHARE = 0.5


@dataclass(frozen=True)
class Layout:
    """`lanes` groups of ranks, each with its own conditioning.

    A lane splits the tokens `ulysses` x `ring` ways, or else the layers `tensor` ways.
    """

    lanes: int
    ulysses: int
    ring: int
    tensor: int = 1

    @property
    def lane_size(self) -> int:
        return self.ulysses * self.ring * self.tensor

    @property
    def work_of_a_lane(self) -> float:
        """The work of one device in a lane's place, as a multiple of one rank's work."""
        return self.ulysses * self.ring * (1 + (self.tensor - 1) * DIVIDED_SHARE)

    def ranks(self, lane: int) -> range:
        return range(lane * self.lane_size, (lane + 1) * self.lane_size)

    def __str__(self) -> str:
        parts = zip(("CFG", "Ulysses", "Ring", "Tensor"), astuple(self), strict=True)
        return " x ".join(f"{name} {degree}" for name, degree in parts if degree > 1)

    def in_words(self) -> str:
        """Says what the names and numbers of `str` mean."""
        meanings = (
            (self.ulysses, "each take some of the attention heads"),
            (self.ring, "each take some of the tokens, and fetch the others' keys"),
            (self.tensor, "each take a part of every layer"),
        )
        return ", and ".join(f"{n} devices {meaning}" for n, meaning in meanings if n > 1)


def choose_layout(
    name: str, ranks: int, heads: int, lanes: int = 1, hosts: Sequence[object] = ()
) -> Layout:
    """Resolves a layout's name. `hosts` has each rank's machine, with equal ones together."""
    if ranks % lanes:
        raise ValueError(f"cfg_parallel needs an even number of devices, not {ranks}.")
    size = ranks // lanes
    # Ulysses waits for two exchanges in each attention, so it stays within a machine.
    together = math.gcd(size, *Counter(hosts).values())
    if name == "auto":  # it moves less data than Ring, as far as the heads divide evenly
        ulysses = math.gcd(together, heads)
    elif name == "hybrid":
        splits = [degree for degree in range(2, size) if size % degree == 0]
        if not splits:
            raise ValueError(
                f"Layout 'hybrid' splits two ways, which {size} devices cannot. Use 'auto'."
            )
        ulysses = max(splits, key=lambda n: (together % n == 0, heads % n == 0, n))
    elif name in LAYOUTS:
        ulysses = size if name == "ulysses" else 1
    else:
        raise ValueError(f"layout must be one of {LAYOUTS}, not {name!r}.")
    return Layout(lanes, ulysses, size // ulysses)
