"""The pool of device memory, over a stand-in that only counts."""

import gc
import weakref

import numpy as np

from fastlogit.backends.numba_cuda.pool import MOST_IDLE_BYTES, Pool


def counting_pool():
    sizes = []
    return Pool(lambda size: sizes.append(size) or object()), sizes


def test_a_block_is_lent_again_once_nothing_refers_to_its_loan():
    pool, sizes = counting_pool()
    first = pool.lend(1000, "one")
    second = pool.lend(1000, "one")
    memory = first.memory
    assert second.memory is not memory
    del first
    assert pool.lend(990, "one").memory is memory and sizes == [1024, 1024]


def test_a_block_outlives_a_loan_that_is_collected_in_a_cycle():
    pool, freed = Pool(np.empty), []
    cycle = [pool.lend(64, None)]
    cycle.append(cycle)
    weakref.finalize(cycle[0].memory, freed.append, True)  # as numba-cuda frees its memory
    del cycle
    gc.collect()
    assert pool.idle_bytes == 64 and not freed
    pool.clear()
    assert freed


def test_a_block_never_goes_to_another_user():
    pool, sizes = counting_pool()
    for user in ("one", "another", "one"):
        pool.lend(64, user)
    assert sizes == [64, 64]


def test_a_block_is_large_enough_and_wastes_at_most_a_quarter():
    pool, sizes = counting_pool()
    loans = [(size, pool.lend(size, None)) for size in [*range(1, 300), 10**6 + 1, MOST_IDLE_BYTES + 1]]
    assert all(size <= given <= 1.25 * size for (size, _), given in zip(loans, sizes, strict=True))


def test_idle_memory_is_bounded_and_a_huge_block_displaces_none():
    pool, _ = counting_pool()
    for user in range(5):
        pool.lend(MOST_IDLE_BYTES // 2, user)
    pool.lend(2 * MOST_IDLE_BYTES, None)
    assert pool.idle_bytes == MOST_IDLE_BYTES
    pool.clear()
    assert pool.idle_bytes == 0
