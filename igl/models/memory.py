"""Batch sizes that follow the available memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# Activations of one token in one block, as an upper bound, in multiples of the width.
_FLOATS_PER_WIDTH = 40
_MAX_PADDING = 0.2  # of a sequence in a batch


def _get_memory_limit() -> int:
    """The limit of a Slurm job or a container; 0 without one."""
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    per_node, per_cpu, cpus = (int(os.environ.get(name) or 0) for name in names)
    if megabytes := per_node or per_cpu * cpus:
        return megabytes << 20
    with suppress(OSError, ValueError):
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return 0


def get_free_bytes(device: torch.device) -> int:
    """The memory that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if limit := _get_memory_limit():
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)


def estimate_batch_tokens(device: torch.device, width: int) -> int:
    """A CPU is fastest while the activations fit its cache, and a GPU with all that fits its memory."""
    optimum = 512 * max(2, torch.get_num_threads()) if device.type == "cpu" else 32768
    return max(1, min(optimum, get_free_bytes(device) // (2 * 4 * _FLOATS_PER_WIDTH * width)))


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class Batcher:
    """Calls a function on slices of at most `size` items, and halves `size` whenever memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = max(1, size)

    def map[T](self, function: Callable[[slice], T], count: int) -> Iterator[T]:
        """Yield `function` of each slice of `range(count)`."""
        return self._map(function, count, lambda start: (min(count, start + self.size), 1))

    def map_sequences[T](
        self, function: Callable[[slice], T], lengths: Sequence[int], max_padded_length: float
    ) -> Iterator[T]:
        """As `map`, for sequences whose tokens count towards `size` once padded to a batch's longest.

        Sequences are batched only with neighbours of about their length, or above `max_padded_length`, of
        exactly their length.
        """

        def find_batch(start: int) -> tuple[int, int]:
            stop, shortest, longest = start + 1, lengths[start], lengths[start]
            while stop < len(lengths):
                low, high = min(shortest, lengths[stop]), max(longest, lengths[stop])
                min_length = high if high > max_padded_length else (1 - _MAX_PADDING) * high
                if low < min_length or (stop + 1 - start) * high > self.size:
                    break
                stop, shortest, longest = stop + 1, low, high
            return stop, longest

        return self._map(function, len(lengths), find_batch)

    def _map[T](
        self, function: Callable[[slice], T], count: int, find_batch: Callable[[int], tuple[int, int]]
    ) -> Iterator[T]:
        start = 0
        while start < count:
            stop, cost = find_batch(start)
            try:
                result = function(slice(start, stop))
            except (RuntimeError, MemoryError) as error:
                if stop - start == 1 or not _is_out_of_memory(error):
                    raise
                self.size = (stop - start) // 2 * cost
                continue
            yield result
            start = stop
