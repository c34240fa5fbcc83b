import gradloom as gl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (gl.optim.cosine_schedule(0.5, 10, final_lr=0.1), lambda o: schedulers.CosineAnnealingLR(o, 10, 0.1)),
        (gl.optim.linear_schedule(0.5, 8, final_lr=0.1), lambda o: schedulers.LinearLR(o, 1, 0.2, 8)),
        (gl.optim.step_schedule(0.5, 3), lambda o: schedulers.StepLR(o, 3)),
        (gl.optim.step_schedule(0.5, 1, 0.9), lambda o: schedulers.ExponentialLR(o, 0.9)),
    ],
)
def test_schedules_follow_pytorch(schedule, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler = scheduler(optimizer)
    for step in range(11):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_warmup_rises_to_the_rate_and_the_end_holds():
    schedule = gl.optim.linear_schedule(1, 6, warmup_steps=4)
    assert list(map(schedule, range(8))) == [0.25, 0.5, 0.75, 1, 1, 0.5, 0, 0]
    with pytest.raises(ValueError, match="warmup_steps < steps"):
        gl.optim.cosine_schedule(1, 4, warmup_steps=4)


def descend(w, optimizer, steps):
    loss = (w**4).sum()
    graph = w.context.graph(loss).backward(loss).optimize(optimizer)
    for _ in range(steps):
        graph.run()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"weight_decay": 0.1}), ("SGD", {"momentum": 0.9})])
def test_state_has_pytorchs_values_and_carries_a_run_on(name, options):
    start = np.array([[1, -0.5], [0.25, 0.75]], np.float32)
    first, optimizer = gl.Context().param(start), getattr(gl.optim, name)(0.05, **options)
    assert optimizer.state_dict({"w": first}) == {}
    descend(first, optimizer, 3)
    state = optimizer.state_dict({"w": first})

    expected = torch.tensor(start, requires_grad=True)
    peer = getattr(torch.optim, name)([expected], 0.05, **options)
    for _ in range(3):
        peer.zero_grad()
        (expected**4).sum().backward()
        peer.step()
    for key, value in peer.state[expected].items():
        assert_allclose(state[f"w.{key}"], value, rtol=1e-5)

    second, restored = gl.Context().param(first.numpy()), getattr(gl.optim, name)(0.05, **options)
    restored.load_state_dict({"w": second}, state)
    descend(first, optimizer, 2)
    descend(second, restored, 2)
    assert first.numpy().tobytes() == second.numpy().tobytes()


def test_state_that_does_not_fit_changes_nothing():
    w, optimizer = gl.Context().param([1.0, 2.0]), gl.optim.AdamW()
    descend(w, optimizer, 1)
    state = optimizer.state_dict({"w": w})
    zeros = {key: np.zeros_like(value) for key, value in state.items()}
    for bad, message in [
        (zeros | {"w.exp_avg_sq": np.zeros(3)}, "w.exp_avg_sq needs the shape"),
        (zeros | {"v.step": 1}, "unknown entry v.step"),
        ({"w.step": 0, "w.exp_avg": np.zeros(2)}, "lacks w.exp_avg_sq"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({"w": w}, bad)
        np.testing.assert_equal(optimizer.state_dict({"w": w}), state)
