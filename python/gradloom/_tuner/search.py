"""Finding the fastest choice for one problem, from timings that are noisy."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

Choice = dict[str, Any]  # A value for some of a problem's knobs. The backend's cost model sets the others.
Knob = tuple[str, Sequence[Any]]  # A name and its values: the one in force, then the others, the most promising first.


class Trial(Protocol):
    """What a backend tells the tuner of one problem."""

    @property
    def key(self) -> str: ...

    @property
    def multiply_adds(self) -> float: ...

    def knobs(self, choice: Choice) -> Sequence[Knob]:
        """Those that matter under this choice. A value that the backend cannot use is not in force."""

    def describe(self, choice: Choice) -> str:
        """Choices with the same description do the same work."""

    def seconds(self, choices: list[Choice], repeats: int) -> list[float]:
        """The time of one run with each choice in turn, as the mean of `repeats`."""


class Effort(NamedTuple):
    values: int | None  # Of each knob, beside the one in force.
    sweeps: int  # Over all the knobs. One that changes nothing is the last.
    rounds: int  # Of a heat. A duel has twice as many.


MODES = {"rapid": Effort(2, 1, 4), "normal": Effort(4, 2, 5), "exhaustive": Effort(None, 4, 10)}
SAMPLE_SECONDS, MOST_REPEATS = 3e-4, 200
# A challenger must be this much faster in the median, and faster at all in this share of a duel's rounds.
LEAST_GAIN, LEAST_WINS = 1.03, 0.85
# A candidate whose best time is this far behind leaves its heat.
HOPELESS = 1.15


def is_in_force(choice: Choice, trial: Trial) -> bool:
    return choice == _part_in_force(choice, trial)


def _part_in_force(choice: Choice, trial: Trial) -> Choice:
    return {name: values[0] for name, values in trial.knobs(choice) if choice.get(name) == values[0]}


class Search:
    """Turns one knob at a time. Its values run a heat, whose leader must then beat the best so far in a duel on fresh
    timings, as the least of many noisy times flatters. Rivals always take turns, so a slow spell hits them alike."""

    def __init__(self, trial: Trial, effort: Effort) -> None:
        self._trial, self._effort = trial, effort
        self.tried = {trial.describe({})}
        trial.seconds([{}], 1)
        self.default_seconds = min(trial.seconds([{}] * 3, 1))
        self._repeats = min(math.ceil(SAMPLE_SECONDS / max(self.default_seconds, 1e-9)), MOST_REPEATS)
        self.winner: Choice = {}
        for _ in range(effort.sweeps):
            if not self._sweep():
                break
        self.gain = self._duel({}, self.winner) if self.winner else 1.0
        if self.gain == 1:
            self.winner = {}

    def _sweep(self) -> bool:
        start, turned = self.winner, set[str]()
        while knobs := [knob for knob in self._trial.knobs(self.winner) if knob[0] not in turned]:
            turned.add(knobs[0][0])
            leader = self._heat(self._rivals(*knobs[0]))
            if leader is not self.winner and self._duel(self.winner, leader) > 1:
                self.winner = leader
        return self.winner is not start

    def _rivals(self, name: str, values: Sequence[Any]) -> list[Choice]:
        rivals: list[Choice] = []
        for value in values[1:]:
            choice = _part_in_force(self.winner | {name: value}, self._trial)
            if (description := self._trial.describe(choice)) not in self.tried and len(rivals) != self._effort.values:
                self.tried.add(description)
                rivals.append(choice)
        return rivals

    def _round(self, choices: list[Choice], number: int) -> list[float]:
        """Every other round runs backwards, so that no place in the order is favoured."""
        way = -1 if number % 2 else 1
        return self._trial.seconds(choices[::way], self._repeats)[::way]

    def _heat(self, rivals: list[Choice]) -> Choice:
        field = [(choice, list[float]()) for choice in (self.winner, *rivals)]
        for number in range(self._effort.rounds):
            if len(field) == 1:
                return field[0][0]
            for (_, times), seconds in zip(field, self._round([choice for choice, _ in field], number), strict=True):
                times.append(seconds)
            best = min(min(times) for _, times in field)
            field = [(choice, times) for choice, times in field if number == 0 or min(times) <= HOPELESS * best]
        return min(field, key=lambda entry: statistics.median_low(entry[1]))[0]

    def _duel(self, holder: Choice, challenger: Choice) -> float:
        """How many times as fast the challenger is, if it clearly wins; or else 1."""
        rounds, ratios = 2 * self._effort.rounds, list[float]()
        for number in range(rounds):
            held, challenged = self._round([holder, challenger], number)
            ratios.append(held / challenged if challenged > 0 else 1)
            if sum(ratio <= 1 for ratio in ratios) > (1 - LEAST_WINS) * rounds:
                return 1
        gain = statistics.median(ratios)
        return gain if gain >= LEAST_GAIN else 1
