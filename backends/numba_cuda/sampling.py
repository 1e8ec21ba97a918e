"""Drawing a sample of the rows on the card. A hash of its number decides for each row, so threads need not agree."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float64, int64, uint64

from ..vectors import SamplePlan
from .compiler import Kernel, helper
from .kernels import tree_total
from .memory import allocate, download, nothing, upload
from .runtime import THREADS, cuda

_HASH_BITS = 32
_MASK, _MIXER = (1 << _HASH_BITS) - 1, 0x45D9F3B  # an odd number whose products spread each bit over the others


def draw(codes: Any, weight: Any, plan: SamplePlan, run: int) -> tuple[Any, Any]:
    """The rows, and how many each stands for. Each thread first counts its own, which tells it where they go."""
    by_thread, by_block = allocate((choose.blocks * THREADS,), np.int64), allocate((choose.blocks,), np.int64)
    given = (codes, weight, plan.stride, plan.rare_stride, plan.rare_class, float(plan.heavy), run, by_thread, by_block)
    choose(*given, nothing(np.int64), nothing())
    ends = np.cumsum(counts := download(by_block))
    chosen, stands_for = allocate((int(ends[-1]),), np.int64), allocate((int(ends[-1]),))
    if chosen.size:
        upload(ends - counts, into=by_block)
        choose(*given, chosen, stands_for)
    return chosen, stands_for


@helper
def _is_drawn(number: Any, stride: Any) -> Any:
    """True for one number in ``stride``."""
    mixed = number & _MASK
    for _ in range(2):
        mixed = ((mixed >> _HASH_BITS // 2) ^ mixed) * _MIXER & _MASK
    return mixed * stride <= _MASK


@Kernel
def choose(
    codes: Any,
    weight: Any,
    stride: Any,
    rare_stride: Any,
    rare_class: Any,
    heavy: Any,
    run: Any,
    by_thread: Any,
    by_block: Any,
    chosen: Any,
    stands_for: Any,
) -> None:
    """If ``chosen`` is empty, this only counts. Otherwise ``by_block`` says where each block's rows start."""
    shared, thread, own = cuda.shared.array(0, float64), int64(cuda.threadIdx.x), int64(cuda.grid(1))
    place = 0
    if chosen.size:
        place = by_block[cuda.blockIdx.x]
        for other in range(own - thread, own):
            place += by_thread[uint64(other)]
    for number in range(own, (codes.size + run - 1) // run, int64(cuda.gridsize(1))):
        is_run_drawn = _is_drawn(number, stride)
        for row in range(number * run, min((number + 1) * run, codes.size)):
            share, is_drawn = stride, is_run_drawn
            if weight.size and weight[uint64(row)] > heavy:
                share, is_drawn = 1, True
            elif rare_stride < stride and codes[uint64(row)] == rare_class:
                share, is_drawn = rare_stride, _is_drawn(row, rare_stride)
            if is_drawn and chosen.size:
                chosen[uint64(place)], stands_for[uint64(place)] = row, share
            place += 1 if is_drawn else 0
    if not chosen.size:
        by_thread[uint64(own)] = place
        total = tree_total(shared, float64(place), thread, thread, THREADS, 1)
        if thread == 0:
            by_block[cuda.blockIdx.x] = int64(total)
