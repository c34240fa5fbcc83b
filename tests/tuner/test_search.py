"""The search, on made-up problems whose true times are known."""

import random

import pytest
from gradloom._tuner.search import MODES, Search


class MadeUp:
    """Each knob's value multiplies the time. The machine drifts, jitters and now and then stalls."""

    def __init__(self, factors, seed):
        self.factors, self.rng, self.speed = factors, random.Random(seed), 1

    def knobs(self, choice):
        return [
            (name, list(dict.fromkeys([choice.get(name, 0), *range(len(values))])))
            for name, values in self.factors.items()
        ]

    def describe(self, choice):
        return str([choice.get(name, 0) for name in self.factors])

    def seconds(self, choices, repeats):
        return [self.one_time(choice) for choice in choices]

    def one_time(self, choice):
        if self.rng.random() < 0.03:
            self.speed = self.rng.choice([1, 1.6])
        taken = 1e-3 * self.speed * self.rng.gauss(1, 0.02) * (3 if self.rng.random() < 0.02 else 1)
        for name, value in choice.items():
            taken *= self.factors[name][value]
        return taken


@pytest.mark.parametrize("mode", MODES)
def test_noise_does_not_unseat_the_default(mode):
    factors = {name: [1, 1, 1.01, 1.05, 1] for name in "abcd"}
    assert not any(Search(MadeUp(factors, seed), MODES[mode]).winner for seed in range(100))


@pytest.mark.parametrize("mode", MODES)
def test_real_gains_are_found_through_the_noise(mode):
    factors = {"a": [1, 1.3, 0.8], "b": [1, 1, 1.1], "c": [1, 0.85, 1]}
    searches = [Search(MadeUp(factors, seed), MODES[mode]) for seed in range(100)]
    right = [search for search in searches if search.winner == {"a": 2, "c": 1}]
    assert len(right) >= 85
    assert all(search.gain == pytest.approx(1 / 0.8 / 0.85, rel=0.05) for search in right)


def test_slower_modes_look_further():
    factors = {"a": [1, 1.1, 1.1, 0.8, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1, 0.5]}
    winners = [Search(MadeUp(factors, 1), effort).winner for effort in MODES.values()]
    assert winners == [{}, {"a": 3}, {"a": 10}]
