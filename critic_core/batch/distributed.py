"""The rank of this process among those that `accelerate launch` or `torchrun` started."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The processes synchronize only at the start and the end, and one shard can take far longer than another.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world_size: int = 1

    def all_gather[Item](self, items: list[Item]) -> list[Item]:
        """Return the concatenated `items` of all processes. It blocks until each has called it."""
        if self.world_size == 1:
            return items
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, items)
        return [item for rank_items in gathered for item in rank_items]


@contextmanager
def init_process_group() -> Generator[Shard]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Shard()
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    # Only report lines are exchanged, so the CPU backend serves GPUs too.
    dist.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield Shard(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
