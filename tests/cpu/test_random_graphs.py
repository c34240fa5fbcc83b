"""The first seeds of random_graphs.py."""

import pytest
from support.random_graphs import check_seed

BLOCK = 30


@pytest.mark.parametrize("start", range(0, 10 * BLOCK, BLOCK))
def test_random_graphs(start):
    for seed in range(start, start + BLOCK):
        check_seed(seed)
