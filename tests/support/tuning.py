"""Putting chosen candidates in the tuner's place."""

import random
from unittest import mock

from gradloom._tuner import Tuner, search


def choices_of(trial, mixtures):
    """The default, each value of each knob that some setting of the others reveals, and seeded mixtures of values."""
    choices, seen, rng = [{}], set(), random.Random(trial.key)
    for choice in choices:
        for name, values in trial.knobs(choice):
            seen.add((name, values[0]))
            choices += [choice | {name: value} for value in values if (name, value) not in seen]
            seen.update((name, value) for value in values)
    for _ in range(mixtures):
        choices.append(choice := {})
        while knobs := [knob for knob in trial.knobs(choice) if knob[0] not in choice]:
            choice[knobs[0][0]] = rng.choice(knobs[0][1])
    return list({trial.describe(choice): choice for choice in choices}.values())


def with_every_candidate(run, mixtures=4, choices_of=choices_of):
    """Calls `run`, which opens a tuned context, until each of its problems has had each candidate. Yields the results,
    and what ran by problem."""
    waiting, ran = {}, {}

    def answer(_, trial):
        if trial.key not in waiting:
            waiting[trial.key] = choices_of(trial, mixtures)
        choice = waiting[trial.key].pop() if waiting[trial.key] else {}
        ran[trial.key] = trial.describe(choice)
        return choice

    # Each form of packed weights makes new problems, which get their turns only while it is in force.
    with mock.patch.object(Tuner, "__call__", answer):
        while not ran or any(waiting[key] for key in ran):
            ran.clear()
            results = run()
            assert ran, "nothing was tuned"
            yield results, dict(ran)


def prefer_changes(monkeypatch):
    """Runs the real timings, and then makes the candidate with the most knobs turned seem the fastest."""
    real = search.Search._round

    def rigged(self, choices, number):
        self._repeats = 1
        if number == 0:
            real(self, choices, number)
        return [0.5 ** len(choice) for choice in choices]

    monkeypatch.setattr(search.Search, "_round", rigged)
