"""The process groups that a layout needs."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..layout import Layout

# The host keeps the deadline. This only stops torch's own from coming first.
COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Groups:
    """Those that this rank is in."""

    layout: Layout
    sequence: dist.ProcessGroup
    ulysses: dist.ProcessGroup
    ring: dist.ProcessGroup

    @classmethod
    def create(cls, layout: Layout) -> "Groups":
        """A collective: every rank of the pool must call it."""

        def own_group(rows: torch.Tensor) -> dist.ProcessGroup:
            group, _ = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=COLLECTIVE_TIMEOUT)
            assert isinstance(group, dist.ProcessGroup)  # every rank is in one of the rows
            return group

        grid = torch.arange(dist.get_world_size()).view(layout.lanes, layout.ring, layout.ulysses)
        return cls(
            layout,
            sequence=own_group(grid.flatten(1)),
            ulysses=own_group(grid.flatten(0, 1)),
            ring=own_group(grid.transpose(1, 2).flatten(0, 1)),
        )
