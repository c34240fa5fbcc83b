"""Sampling against the logits processors of transformers, and stop strings."""

import random

import numpy as np
import pytest
import torch
from gradloom.llm._sampling import Sampler, until_stop
from transformers.generation import logits_process as peer

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}


def expected_chances(logits, previous, temperature, top_k, top_p, min_p, repeat_penalty):
    steps = [peer.RepetitionPenaltyLogitsProcessor(repeat_penalty), peer.TopKLogitsWarper(top_k or len(logits))]
    steps += [peer.TopPLogitsWarper(top_p), peer.MinPLogitsWarper(min_p), peer.TemperatureLogitsWarper(temperature)]
    scores = peer.LogitsProcessorList(steps)(torch.tensor([previous[-64:]]), torch.tensor(logits).double()[None])
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize("size", [30, 20_001])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 3000},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.02},
        {"min_p": 1.0},
        {"repeat_penalty": 1.7},
        {"top_p": 0.8, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 25, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.2},
    ],
    ids=str,
)
def test_chances_equal_those_of_transformers(size, options):
    rng = np.random.default_rng(size)
    logits = 3 * rng.standard_normal(size, np.float32)
    logits[3], logits[-1] = -np.inf, logits.max() - 0.1
    previous = [size - 1, *rng.integers(size, size=62).tolist(), *[int(logits.argmax())] * 2]
    given = logits.copy()
    ids, weights = Sampler(**OFF | options).candidates(given, previous)
    chances = np.bincount(ids, weights / weights.sum(), size)
    np.testing.assert_allclose(chances, expected_chances(logits, previous, **OFF | options), rtol=1e-4)
    np.testing.assert_array_equal(given, logits)


def test_draws_follow_the_chances_and_the_seed():
    def draws(seed, count):
        sampler = Sampler(**OFF, seed=seed)
        return [sampler(np.array([0, -np.inf, np.log(6), np.log(3), -np.inf]), []) for _ in range(count)]

    many = draws(0, 4000)
    assert set(many) == {0, 2, 3}
    np.testing.assert_allclose(np.bincount(many) / 4000, [0.1, 0, 0.6, 0.3], atol=0.03)
    assert many[:50] == draws(0, 50) != draws(1, 50)


@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_no_temperature_is_greedy_after_the_penalty(temperature):
    sampler = Sampler(temperature, repeat_penalty=2)
    assert [sampler(np.array([2, 3, 1]), previous) for previous in ([], [1], [1] + [2] * 64)] == [1, 0, 1]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("size", [10, 20_001])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(temperature, size, value):
    for token in 5, size - 1:
        logits = np.random.default_rng(0).standard_normal(size, np.float32)
        logits[token] = value
        with pytest.raises(ValueError, match=f"logit for token {token} is {value}"):
            Sampler(temperature)(logits, [])
    with pytest.raises(ValueError, match="is -inf"):
        Sampler(temperature)(np.full(size, -np.inf), [])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [-1, np.nan, np.inf, "1"],
        "top_k": [-1, 1.5],
        "top_p": [-0.1, 1.1],
        "min_p": [2, None],
        "repeat_penalty": [0],
        "seed": [-1, 0.5],
    }.items(),
)
def test_bad_arguments_are_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"{name} must be"):
            Sampler(**{name: value})


def test_text_is_held_back_only_while_it_may_be_a_stop():
    pieces = iter(["a E", "N", "x EN", "D b", "never read"])
    assert list(until_stop(pieces, "END")) == ["a ", "ENx "]
    assert list(pieces) == ["never read"]
    assert list(until_stop(["a EN"], ["END"])) == ["a ", "EN"]
    with pytest.raises(ValueError, match="not empty"):
        until_stop([], [""])


def test_the_stop_does_not_depend_on_the_pieces():
    rng = random.Random(0)
    for _ in range(300):
        pieces, stops = (["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(n)] for n in (5, 2))
        expected = ""
        for letter in "".join(pieces):
            expected += letter
            if ends := [len(stop) for stop in stops if expected.endswith(stop)]:
                expected = expected[: -max(ends)]
                break
        assert "".join(until_stop(pieces, stops)) == expected
