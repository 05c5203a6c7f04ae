"""Limit the thread pools of torch and BLAS, whose idle threads spin and slow each other down."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import LibController, ThreadpoolController


@cache
def _get_blas_pools() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def limit_to_one_thread(*, includes_torch: bool = True) -> Iterator[None]:
    """The matrices are so small that more threads only add synchronisation.

    `ThreadpoolController.limit` would take longer than tracking a row. It also misses torch's own copy of MKL.
    """
    pools: list[Any] = [torch, *_get_blas_pools()] if includes_torch else _get_blas_pools()
    changed_pools = [(pool, count) for pool in pools if (count := pool.get_num_threads()) != 1]
    for pool, _ in changed_pools:
        pool.set_num_threads(1)
    try:
        yield
    finally:
        for pool, count in changed_pools:
            pool.set_num_threads(count)
