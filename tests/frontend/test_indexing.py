"""Indexing syntax, against NumPy."""

import random

import gradloom as gl
import numpy as np
import pytest
from numpy.testing import assert_array_equal

DATA = np.arange(4 * 5 * 3 * 4).reshape(4, 5, 3, 4)


def random_part(choices):
    bound = lambda: choices.choice([None, None, choices.randint(-7, 7)])  # noqa: E731
    return choices.choice(
        [
            *[slice(bound(), bound(), choices.choice([None, 1, 2, -1, -3, 10**20]))] * 4,
            *[choices.randint(-4, 4), np.int32(choices.randint(0, 2)), np.array(1)],
            *[None, ..., [], [0, -1, 2], [[1], [0]], np.uint8([2, 2, 4]), (0, 1)],
            np.array([choices.random() < 0.5 for _ in range(choices.choice([3, 4, 5]))]),
            np.arange(12).reshape(3, 4) % 5 == 0,
        ]
    )


@pytest.mark.parametrize("as_tensors", [False, True])
def test_random_keys_give_what_numpy_gives(as_tensors):
    choices, ctx, valid = random.Random(0), gl.Context(threads=1), 0
    x = ctx.state(DATA)
    for _ in range(1500):
        key = tuple(random_part(choices) for _ in range(choices.randint(0, 5)))
        is_index = [as_tensors and isinstance(part, np.ndarray) and part.dtype != bool for part in key]
        ours = tuple(ctx.state(part) if swap else part for part, swap in zip(key, is_index, strict=True))
        try:
            wanted = DATA[key]
        except IndexError:
            with pytest.raises(IndexError):
                # A tensor's indices are checked as they are used, and an empty result uses none.
                if not x[ours].numpy().size and any(is_index):
                    raise IndexError from None
            continue
        if wanted.size:  # NumPy does not always check the indices of an empty result.
            valid += 1
            assert_array_equal(x[ours].numpy(), wanted, str(key), strict=True)
    assert valid > 400


def test_empty_results_have_numpys_shapes():
    x = gl.Context().state(DATA)
    for key in [np.s_[[]], np.s_[:, 3:1], np.s_[[], :, []], np.s_[np.zeros(4, bool), None], np.s_[9:, [0, 1]]]:
        assert x[key].numpy().shape == DATA[key].shape


def test_iteration_and_length():
    x = gl.Context().state(DATA)
    assert len(x) == 4
    assert_array_equal([row.numpy() for row in x], DATA)
    with pytest.raises(TypeError, match="no axes"):
        list(x[0, 0, 0, 0])


@pytest.mark.parametrize("key", [1.0, "a", True, np.True_, [0.5], ["a"], np.array(True), {1}, slice(0.5, 2)])
def test_keys_of_the_wrong_type(key):
    with pytest.raises(TypeError):
        gl.Context().state(DATA)[key]


def test_a_mask_that_is_a_tensor_is_refused_with_the_way_out():
    x = gl.Context().state(DATA)
    with pytest.raises(TypeError, match=r"gl\.where"):
        x[x > 3]
