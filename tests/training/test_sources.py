"""`fit` and `evaluate` on map-style data sets, iterables and tables, against a plain loop in PyTorch."""

import collections
import functools
import itertools
import multiprocessing
import threading
import traceback
import tracemalloc

import datasets
import gradloom as gl
import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.training_runs import After, Lazy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

F = torch.nn.functional
X = np.random.default_rng(0).normal(size=(23, 5)).astype(np.float32)
Y = np.random.default_rng(1).integers(4, size=23)
START = np.random.default_rng(2).normal(size=(4, 5)).astype(np.float32)
BATCHES = [(X[start : start + 10], Y[start : start + 10]) for start in (0, 10, 20)]
Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture(autouse=True)
def no_thread_is_left():
    def running():
        return {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__}

    before = running()
    yield
    for thread in running() - before:
        assert thread.name == "QueueFeederThread"  # A closed DataLoader's ends by itself.
        thread.join(30)
    assert running() <= before and not multiprocessing.active_children()


def trained(data, wrap=lambda linear: linear, **options):
    ctx = gl.Context(threads=1)
    weight = ctx.param(START)
    options = {"epochs": 2, "batch_size": 10, "shuffle": False} | options
    history = gl.fit(ctx, wrap(lambda x: gl.linear(x, weight)), data, gl.optim.SGD(0.3), **options)
    return weight.numpy(), history


def pytorch(batches, loss=lambda output, y: F.cross_entropy(output.movedim(-1, 1), y)):
    weight = torch.tensor(START, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.3)
    for x, *targets in batches:
        optimizer.zero_grad()
        loss(torch.as_tensor(x).float() @ weight.T, *map(torch.as_tensor, targets)).backward()
        optimizer.step()
    return weight.detach()


@functools.cache
def table():
    return datasets.Dataset.from_dict({"text": ["a"] * len(X), "features": X.tolist(), "label": Y.tolist()})


def tensors():
    return TensorDataset(torch.tensor(X), torch.tensor(Y))


def one_buffer():
    x, y = np.empty_like(X[:10]), np.empty_like(Y[:10])
    for inputs, labels in BATCHES:
        x[: len(labels)], y[: len(labels)] = inputs, labels
        yield x[: len(labels)], y[: len(labels)]


class Streamed(IterableDataset):
    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        return iter(BATCHES)


KINDS = {
    "tuples": lambda: Lazy(zip(X, Y, strict=True)),
    "named tuples": lambda: Lazy(map(Pair, X.tolist(), Y.tolist())),
    "dicts": lambda: Lazy({"name": "a", "y": y, "image": x} for x, y in zip(X, Y, strict=True)),
    "a list of samples": lambda: list(zip(X, Y, strict=True)),
    "Dataset of samples": lambda: gl.Dataset(Lazy(zip(2 * X, Y, strict=True)), transform=lambda x: x / 2),
    "Dataset of a list": lambda: gl.Dataset(list(zip(X, Y, strict=True))),
    "Dataset of lazy inputs": lambda: gl.Dataset(Lazy(X), Y),
    "Dataset of a dict": lambda: gl.Dataset({"labels": Y, "pixels": X}),
    "TensorDataset": tensors,
    "Subset": lambda: Subset(tensors(), range(len(X))),
    "DataLoader": lambda: DataLoader(tensors(), 10),
    "DataLoader with a worker": lambda: DataLoader(tensors(), 10, num_workers=1),
    "IterableDataset": Streamed,
    "a list of batches": lambda: BATCHES,
    "a function that fills one buffer": lambda: one_buffer,
    "table": table,
    "table of arrays": lambda: table().with_format("numpy"),
    "table in a DataLoader": lambda: DataLoader(table(), 10),
    "table of tensors in a DataLoader": lambda: DataLoader(table().with_format("torch"), 10),
    "streamed table": lambda: table().to_iterable_dataset().batch(10),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_trains_as_in_pytorch(kind):
    weight, history = trained(KINDS[kind](), validation=KINDS[kind]())
    assert_allclose(weight, pytorch(2 * BATCHES), atol=1e-5)
    expected = F.cross_entropy(torch.tensor(X @ weight.T), torch.tensor(Y)).item()
    assert history.validation.loss == pytest.approx(expected, rel=1e-5)
    assert [(epoch.step, epoch.train.samples) for epoch in history] == [(3, 23), (6, 23)]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"physical_batch_size": 4}, {"debug": True}])
def test_a_map_style_set_has_the_order_and_the_split_of_arrays(options):
    options = options | {"shuffle": True, "seed": 5, "validation": 0.2}
    data = KINDS["tuples"]()
    assert_allclose(trained(data, **options)[0], trained(gl.Dataset(X, Y), **options)[0], atol=1e-6)
    assert max(collections.Counter(data.reads).values()) == 2  # Once an epoch.


def test_a_shuffling_dataloader_keeps_its_order_and_is_told_the_epoch():
    sampler = DistributedSampler(tensors(), num_replicas=1, rank=0)
    for loader in (DataLoader(tensors(), 10, shuffle=True), DataLoader(tensors(), 10, sampler=sampler)):
        torch.manual_seed(0)
        expected = pytorch(batch for epoch in range(2) for batch in sampler.set_epoch(epoch) or loader)
        torch.manual_seed(0)
        assert_allclose(trained(loader, physical_batch_size=3)[0], expected, atol=1e-5)


def test_no_more_is_read_than_the_steps_need(tmp_path, monkeypatch):
    inputs = Lazy(X)
    data = gl.Dataset(inputs, Y)
    assert not inputs.reads
    trained(data, steps=2, batch_size=3)
    assert inputs.reads == list(range(6))
    stream = itertools.cycle(BATCHES)
    assert trained(stream, epochs=None, steps=4)[1][-1].step == 4 and next(stream) is BATCHES[1]
    assert trained(iter(BATCHES), epochs=None, steps=9)[1][-1].step == 3
    with h5py.File(tmp_path / "data.h5", "w") as file:
        monkeypatch.setattr(h5py.Dataset, "__array__", lambda *_, **__: pytest.fail("all was read at once"))
        file["x"], file["y"] = X, Y
        assert_allclose(trained(gl.Dataset(file["x"], file["y"]))[0], pytorch(2 * BATCHES), atol=1e-5)


def test_batches_from_a_map_style_object_and_from_a_mapped_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = gl.Dataset(np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    for weight, _ in (trained(Lazy(BATCHES), batch_size=None), trained(mapped), trained(mapped, resident=True)):
        assert_allclose(weight, pytorch(2 * BATCHES), atol=1e-5)


def test_tuples_of_one_shape_in_a_dataset_stay_one_array_without_a_target():
    pairs, shapes = gl.Dataset(Lazy(zip(X, 2 * X, strict=True))), []
    for loss in (gl.mean, lambda output, y: output.mean()):
        gl.evaluate(gl.Context(threads=1), lambda x: shapes.append(x.shape) or x, pairs, loss=loss)
    assert shapes == [(23, 2, 5), (23, 5)]


def by_position(linear):
    return lambda a, b: linear(a - b)


def by_name(linear):
    return lambda right, left: linear(left - right)


A, B, T = X + 1, np.ones_like(X), X[:, :4] ** 2


@pytest.mark.parametrize("form", ["samples", "batches", "augmented batches"])
@pytest.mark.parametrize(
    ("parts", "wrap", "options"),
    [
        (lambda a, b, y, t: ((a, b), (y, t)), by_position, {}),
        (lambda a, b, y, t: [a, b, y, t], by_position, {}),
        (lambda a, b, y, t: (t, b, y, a), by_position, {"inputs": [-1, 1], "targets": [2, 0]}),
        (lambda a, b, y, t: {"id": y, "left": a, "right": b, "size": t, "kind": y}, by_name, {}),
        (lambda a, b, y, t: ({"left": a, "right": b}, [y, t]), by_name, {}),
        (lambda a, b, y, t: {"q": b, "p": a, "r": t, "s": y}, by_position, {"inputs": "pq", "targets": "sr"}),
    ],
)
def test_several_inputs_and_targets(parts, wrap, options, form):
    def loss(output, kind, size):
        return gl.cross_entropy(output, kind) + gl.mse_loss(output, size)

    options = {name: list(keys) for name, keys in options.items()}
    batches = [[array[start : start + 10] for array in (A, B, Y, T)] for start in (0, 10, 20)]
    data = Lazy(map(parts, A, B, Y, T)) if form == "samples" else lambda: itertools.starmap(parts, batches)
    augment = (lambda sample, rng: sample) if "augmented" in form else None
    steps = [(a - b, y, t) for a, b, y, t in batches]
    expected = pytorch(steps, lambda output, y, t: F.cross_entropy(output, y) + F.mse_loss(output, t))
    weight, history = trained(data, wrap, loss=loss, epochs=1, augment=augment, validation=data, **options)
    assert_allclose(weight, expected, atol=1e-5)
    assert history.validation.accuracy == pytest.approx(np.mean((X @ weight.T).argmax(1) == Y))


@pytest.mark.parametrize("options", [{"resident": True}, {"augment": lambda sample, rng: sample}])
def test_several_arrays_of_inputs_and_targets(options):
    def loss(output, targets):
        return (output * targets[0] - 2 * targets[1]).mean()

    data = gl.Dataset((A[:, 0], B[:, 0]), (A[:, 1], Y))
    ctx = gl.Context(threads=1)
    w = ctx.param(0.0)
    gl.fit(ctx, lambda a, b: w * (a - b), data, gl.optim.SGD(1), loss=loss, **options)
    assert float(w) == pytest.approx(-np.mean(X[:, 0] * A[:, 1]), rel=1e-5)


@pytest.mark.parametrize("physical", [None, 3])
@pytest.mark.parametrize("kind", ["table", "DataLoader"])
def test_padded_batches_build_a_graph_per_bucket_and_train_as_in_pytorch(kind, physical):
    rng, shapes = np.random.default_rng(0), []
    sizes = [3, 1, 2, 4, 7, 2, 5, 8, 12, 3, 1, 9, 2, 2, 3, 1]
    samples = [{"x": rng.normal(size=(size, 5)), "labels": rng.integers(4, size=size)} for size in sizes]
    collate = gl.data.pad_to_buckets([4, 8, 16], {"x": 0, "labels": -100})
    data, options = DataLoader(samples, 4, collate_fn=collate), {}
    if kind == "table":
        data, options = datasets.Dataset.from_list(samples), {"collate": collate}

    def wrap(linear):
        return lambda x: shapes.append(x.shape) or linear(x)

    weight, _ = trained(data, wrap, batch_size=4, physical_batch_size=physical, **options)
    groups = [samples[start : start + 4] for start in range(0, 16, 4)]
    unpadded = [[np.concatenate([sample[key] for sample in group]) for key in ("x", "labels")] for group in groups]
    assert_allclose(weight, pytorch(2 * unpadded), atol=1e-5)
    assert sorted(shapes) == [(count, size, 5) for count in ([1, 3] if physical else [4]) for size in (4, 8, 16)]


def test_many_shapes_point_to_padding():
    ctx, batches = gl.Context(threads=1), (np.ones((1, size)) for size in range(1, 35))
    with pytest.warns(RuntimeWarning, match="pad_to_buckets"):
        assert gl.evaluate(ctx, lambda x: x.sum(1), batches, loss=lambda sums: sums).loss == 17.5


@pytest.mark.parametrize("kind", ["arrays", "tuples", "iterable"])
def test_augmentation_changes_targets_too_and_only_in_training(kind):
    draws, x, y = [], X.copy(), Y.copy()

    def mirror(sample, rng):
        draws.append(rng.random())
        sample[0][...] *= -1
        return sample[0], 3 - sample[1]

    data = {"arrays": gl.Dataset(x, y), "tuples": Lazy(zip(x, y, strict=True)), "iterable": [(x, y)]}[kind]
    weight, history = trained(data, augment=mirror, batch_size=23, validation=data)
    assert_allclose(weight, pytorch(2 * [(-X, 3 - Y)]), atol=1e-5)
    assert history.validation.accuracy == pytest.approx(np.mean((X @ weight.T).argmax(1) == Y))
    assert len(set(draws)) == len(draws) == 46 and np.array_equal(x, X)


def test_augmentation_gets_a_copy_of_a_tensors_row_alone():
    sizes = set()

    def spoil(sample, rng):
        sizes.add(sample[0].untyped_storage().nbytes())
        return sample[0].zero_(), sample[1]

    trained(data := tensors(), augment=spoil)
    assert sizes == {X[0].nbytes} and np.array_equal(data.tensors[0], X)


def test_a_held_out_share_is_not_augmented():
    seen, data = set(), gl.Dataset(X, np.arange(23))
    options = {"validation": 0.3, "seed": 1, "loss": lambda output, y: output.mean()}
    trained(data, augment=lambda sample, rng: seen.add(int(sample[1])) or sample, **options)
    assert seen == set(data.split(0.3, 1)[0].indices())


@pytest.mark.parametrize(("kind", "resident"), [("tuples", None), *(("Dataset of a dict", flag) for flag in (0, 1))])
def test_drop_last_leaves_out_other_samples_each_epoch_and_none_in_validation(kind, resident):
    weight, history = trained(KINDS[kind](), drop_last=True, shuffle=True, validation=KINDS[kind](), resident=resident)
    orders = [gl.Dataset(X).indices(0, epoch) for epoch in range(2)]
    expected = pytorch((X[rows], Y[rows]) for order in orders for rows in (order[:10], order[10:20]))
    assert_allclose(weight, expected, atol=1e-5)
    assert (history.train.samples, history.validation.samples) == (20, 23)


@pytest.mark.parametrize("kind", ["map-style", "iterable"])
def test_the_next_batch_loads_during_a_step(kind):
    loading, stepping, met = [threading.Event() for _ in range(5)], [threading.Event() for _ in range(5)], []

    def load(index):  # Each load waits for the step before it, which waits for that load.
        loading[index].set()
        met.append(index < 2 or stepping[index - 1].wait(20))

    def step(x):
        stepping[index := int(x[0])].set()
        met.append(index in (0, 4) or loading[index + 1].wait(20))
        return x

    ctx, samples = gl.Context(threads=1), Lazy(np.arange(5.0), load)
    data = samples if kind == "map-style" else (samples[index][None] for index in range(5))
    waiting = gl.numpy_op(step)
    gl.evaluate(ctx, waiting, data, batch_size=1, loss=lambda output: output)
    assert len(met) == 10 and all(met)


@pytest.mark.parametrize("kind", ["map-style", "iterable"])
def test_data_of_ten_times_a_memory_cap_trains_under_it(kind):
    class Large:
        def __len__(self):
            return 640

        def __getitem__(self, index):
            return np.full(2**16, index % 256, np.uint8), index % 4

    data = (
        Large() if kind == "map-style" else lambda: ((Large()[row][0][None].repeat(4, 0), Y[:4]) for row in range(160))
    )
    trained(gl.Dataset(X, Y))  # Imports take memory too.
    tracemalloc.start()
    _, history = trained(data, lambda linear: lambda x: linear(x[:, :5] / 255), epochs=1, batch_size=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert history.train.samples == 640 and peak < 640 * 2**16 / 10


def test_a_loader_that_draws_from_a_global_generator_causes_no_new_graphs():
    traces, is_tracing = [], threading.Event()

    def wrap(linear):
        def model(x):
            traces.append(len(x))
            is_tracing.set()
            threading.Event().wait(0.02)
            return linear(x)

        return model

    def draw(index):
        is_tracing.wait(0.002)
        is_tracing.clear()
        np.random.rand()

    batches = Lazy([(X[:size], Y[:size]) for size in (1, 2, 3, 1, 2, 3, 2, 3)], draw)
    trained(batches, wrap, batch_size=None)
    assert traces == [1, 2, 3]


def broken_file(index):
    if index == 12:
        raise OSError("sample 12 is damaged")


@pytest.mark.parametrize("kind", ["map-style", "generator", "DataLoader", "validation"])
def test_a_loaders_exception_arrives_in_its_turn_with_its_traceback(kind):
    data, steps = Lazy(zip(X, Y, strict=True), broken_file), []
    options = {
        "map-style": {"data": data, "workers": 3},
        "generator": {"data": lambda: ((data[start][0][None], Y[:1]) for start in range(0, 20, 4))},
        "DataLoader": {"data": DataLoader(data, 4, num_workers=1)},
        "validation": {"data": BATCHES, "validation": data},
    }[kind]
    callbacks = [After(step, lambda progress: steps.append(progress.step)) for step in range(9)]
    with pytest.raises(OSError, match="sample 12 is damaged") as raised:
        trained(batch_size=4, callbacks=callbacks, **options)
    assert "in broken_file" in "".join(traceback.format_exception(raised.value)) and steps == [1, 2, 3]
    assert raised.value.__notes__[0].startswith(("while reading sample 12", "while reading batch 3"))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("where", ["model", "callback", "stop"])
def test_a_run_that_ends_early_closes_what_it_opened(where):
    closed = []

    def endless():
        try:
            yield from itertools.cycle(BATCHES)
        finally:
            closed.append(True)

    if where == "stop":
        trained(endless, callbacks=[After(2, gl.training.Progress.stop)])
    else:
        options = (
            {"wrap": lambda _: lambda x: 1 / 0} if where == "model" else {"callbacks": [After(2, lambda _: 1 / 0)]}
        )
        with pytest.raises(ZeroDivisionError) as raised:
            trained(endless, **options)
        assert raised.traceback  # It still holds the run.
    assert closed


def test_a_nan_in_loaded_data_is_named():
    samples = [{"pixels": x * (np.nan if row == 14 else 1), "label": 0} for row, x in enumerate(X)]
    with pytest.raises(FloatingPointError, match="NaN, in sample 14 of 'pixels'"):
        trained(samples)


class Once:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        (X, {}, TypeError, "dataset is a gl.Dataset"),
        (datasets.DatasetDict(), {}, TypeError, "one of its splits"),
        (iter(BATCHES), {}, ValueError, "only once.*pass a function"),
        (BATCHES, {"validation": iter(BATCHES)}, ValueError, "only once"),
        (Once(), {}, ValueError, "now gives none"),
        (lambda: [], {}, ValueError, "no batches"),
        ([], {}, ValueError, "no samples"),
        (BATCHES, {"validation": 0.1}, TypeError, "no share of an iterable"),
        (BATCHES, {"drop_last": True}, ValueError, "give it to the loader"),
        (gl.Dataset(X, Y), {"drop_last": True, "batch_size": 24}, ValueError, "leaves nothing"),
        (lambda: zip(X, Y, strict=True), {}, ValueError, "x has 5, y has no axis.*not single samples"),
        ([(X[0], 0), (X[0, :4], 0)], {}, ValueError, r"x has the shapes \(5,\) and \(4,\).*pad_to_buckets"),
        ([(X[0], 0), (X[0], None)], {}, TypeError, "y must hold real numbers"),
        ([(X[0], 0), None], {}, ValueError, "not in a later one"),
        ([{"x": X[0], "kind": 0}], {}, ValueError, "needs a target.*'x', 'kind'.*targets="),
        ([{"text": "a", "label": 0}], {}, ValueError, r"'text' \(not numbers\).*no input"),
        ([{"a": X[0], "b": X[0], "label": 0}], {}, ValueError, r"the model needs \['x'\].*inputs="),
        ([{"a": X[0], "label": 0}], {"inputs": "b"}, ValueError, "inputs: .* not 'b'"),
        ([(X[0], (Y[:1], Y[:1]))], {}, ValueError, "pass another `loss`"),
        (BATCHES, {"augment": lambda sample, rng: None}, TypeError, "must return the sample"),
        (BATCHES, {"workers": -1}, ValueError, "workers must be at least 0"),
    ],
)
def test_bad_data_is_refused_by_name(data, options, error, cause):
    with pytest.raises(error, match=cause):
        trained(data, **options)
