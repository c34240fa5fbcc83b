"""Where batches come from: the rows of a data set, or an iterable. Either gives jobs that each make one `Batch`."""

from __future__ import annotations

import functools
import itertools
import mmap
import operator
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _samples
from .._arrays import Array, natural_dtype
from .._ops.neural import cross_entropy
from ..data import Dataset
from ._loader import Loader
from ._roles import Keys, Parameters, Roles
from ._world import World

Forms = tuple[tuple[tuple[int, ...], str], ...]  # Of each array, a sample's shape and its tensor's dtype.
Collate = Callable[[Any], Any]
Augment = Callable[[Any, "np.random.Generator"], Any]  # Quoted, as NumPy imports that module on first use.

CHECKSUMMED_SAMPLES = 8
_END = object()


class Batch(NamedTuple):
    """`size` counts the samples of all ranks. This rank runs those at the places `own`, which `cut` takes."""

    size: int
    own: range
    forms: Forms
    arrays: list[Array]
    rows: Array | None  # The data set's number for each place.
    is_gathered: bool = True  # If not, the arrays are the whole data set's.

    def cut(self, places: slice) -> list[Array]:
        picks = places if self.is_gathered or self.rows is None else self.rows[places]
        return [array[picks] for array in self.arrays]


@dataclass(frozen=True)
class Options:
    """How `fit` or `evaluate` was told to read data. A training set also has a `seed`."""

    world: World
    model: Any
    loss: Any
    size: int | None
    piece_size: int | None
    inputs: Keys
    targets: Keys
    collate: Collate | None
    workers: int | None
    seed: int | None = None
    shuffle: bool = False
    drop_last: bool = False
    augment: Augment | None = None


class Source:
    """`position` is the place in the epoch, and `example` a first batch in which this rank has samples."""

    roles: Roles
    example: Batch
    transform: Callable[..., Any] | None = None
    is_fixed = False  # Whether every batch is some rows of the example's arrays.
    is_single_use = False

    def __init__(self, options: Options, workers: int) -> None:
        self.options, self.world, self.position = options, options.world, 0
        self.loader = Loader(workers)

    @property
    def is_done(self) -> bool:
        raise NotImplementedError

    def counts(self) -> tuple[int, int | None]:
        """The batches of this epoch so far, and in all if that is known."""
        raise NotImplementedError

    def rest_of(self, epoch: int, limit: int | None) -> Iterator[Batch]:
        """At most `limit` more batches. `close` must follow."""
        raise NotImplementedError

    def recipe(self) -> dict[str, Any]:
        """What has to stay the same for the position to keep its meaning."""
        raise NotImplementedError

    def describe(self, is_split: bool) -> str:
        return "the iterable's batches"

    def checksums(self) -> list[int]:
        """Of a few samples that the recipe cannot vouch for, as reading them may be random."""
        return []

    def rewind(self) -> None:
        self.position = 0

    def close(self) -> None:
        self.loader.stop()

    def _choose_roles(self, example: Any) -> None:
        options = self.options
        takers = Parameters(self.transform or options.model), Parameters(options.loss or cross_entropy)
        self.roles = Roles(example, options.inputs, options.targets, *takers)

    def _augmented(self, samples: list[Any], epoch: int, numbers: Iterable[Iterable[int]]) -> list[Any]:
        """Each sample has random numbers of its own, so that threads, ranks and a resume change none of them."""
        augment, seed, results = self.options.augment, divmod((self.options.seed or 0) % 2**64, 2**32), []
        assert augment
        for sample, number in zip(samples, numbers, strict=False):
            results.append(augment(_samples.copied(sample), np.random.default_rng([*seed, epoch, *number])))
            if results[-1] is None:
                raise TypeError("augment must return the sample, not None")
        return results

    def _stacked(self, samples: list[Any]) -> list[Array]:
        if not hasattr(self, "roles"):
            self._choose_roles(samples[0])
        return [
            _samples.stacked([_samples.part_at(sample, path) for sample in samples], self.roles.name(index))
            for index, path in enumerate(self.roles.paths)
        ]

    def _copied(self, batch: Any) -> list[Array]:
        """Copies, as a loader may fill the same memory with its next batch."""
        if not hasattr(self, "roles"):
            self._choose_roles(batch)
        named = [(self.roles.name(index), _samples.part_at(batch, path)) for index, path in enumerate(self.roles.paths)]
        _check_first_axes(dict(named))
        return [_batch_array(part, name) for name, part in named]


class Rows(Source):
    """A data set in the order of an epoch. A rank reads only its share. `position` counts the samples of all ranks."""

    def __init__(self, dataset: Dataset, options: Options) -> None:
        assert options.size
        self.dataset, self.size, self.transform = dataset, options.size, dataset._transform
        self.is_fixed = not (dataset._is_lazy or options.augment or options.collate)
        # Rows in memory are cut faster than a thread hands them over, and a split batch may be too large to hold.
        is_slow = not self.is_fixed or (any(map(is_mapped, dataset._arrays)) and not options.piece_size)
        super().__init__(options, int(is_slow) if options.workers is None else options.workers)
        self.length = len(dataset) - len(dataset) % self.size * options.drop_last
        if not self.length:
            raise ValueError(f"drop_last leaves nothing of {len(dataset)} samples with batch_size={self.size}")
        self._first: Batch | None = None
        count = min(self.size, self.length)
        own = _own(self.world.share(count)) or range(1)
        if self.is_fixed:
            self._choose_roles(dataset._columns)
            arrays = [_samples.part_at(dataset._columns, path) for path in self.roles.paths]
            self.example = Batch(count, own, _forms(arrays), arrays, None, False)
        else:
            self.example = self._first = self._load(0, self.order(0)[:count], own)

    @property
    def is_done(self) -> bool:
        return self.position >= self.length

    def counts(self) -> tuple[int, int | None]:
        return -(-self.position // self.size), -(-self.length // self.size)

    def order(self, epoch: int) -> Array:
        return self.dataset.indices(self._shuffling_seed, epoch)[: self.length]

    def rest_of(self, epoch: int, limit: int | None) -> Iterator[Batch]:
        order, starts = self.order(epoch), range(self.position, self.length, self.size)[:limit]
        jobs = (functools.partial(self._batch, epoch, start, order[start : start + self.size]) for start in starts)
        for batch in self.loader.results(jobs):
            self.position = min(self.position + self.size, self.length)
            yield batch

    def recipe(self) -> dict[str, Any]:
        dataset = self.dataset
        recipe = {
            "batch size": self.size,
            "shuffling seed": self._shuffling_seed,
            "shard size": dataset._shard_size,
            "number of samples": len(dataset),
        }
        if not dataset._is_lazy:
            rows = self._spread_rows(16)
            recipe["data fingerprint"] = zlib.crc32(b"".join(array[rows].tobytes() for array in dataset._arrays))
        return recipe

    def describe(self, is_split: bool) -> str:
        pieces = f", physical_batch_size={self.options.piece_size or self.size}"
        return f"{len(self.dataset)} samples with batch_size={self.size}{pieces * is_split}"

    def checksums(self) -> list[int]:
        if not self.dataset._is_lazy or len(self.dataset) < 2 * CHECKSUMMED_SAMPLES:
            return []
        samples = map(_samples.parts_of, self.dataset._read(self._spread_rows(CHECKSUMMED_SAMPLES)))
        return [zlib.crc32(b"".join(map(_bytes_of, parts))) for parts in samples]

    @property
    def _shuffling_seed(self) -> int | None:
        return self.options.seed if self.options.shuffle else None

    def _spread_rows(self, count: int) -> Array:
        return self.dataset.indices()[:: -(-len(self.dataset) // count)]

    def _batch(self, epoch: int, start: int, rows: Array) -> Batch:
        own, example = _own(self.world.share(len(rows))), self.example
        if self.is_fixed and not self.loader.workers:
            return Batch(len(rows), own, example.forms, example.arrays, rows, False)
        if not own:
            return _without_samples(example, len(rows))
        return self._first if self._first and epoch == start == 0 else self._load(epoch, rows, own)

    def _load(self, epoch: int, all_rows: Array, own: range) -> Batch:
        rows, collate = all_rows[own.start : own.stop], self.options.collate
        if self.is_fixed:
            arrays = [array[rows] for array in self.example.arrays]
        else:
            samples = self.dataset._read(rows)
            if self.options.augment:
                samples = self._augmented(samples, epoch, rows[:, None].tolist())
            arrays = self._copied(collate(samples)) if collate else self._stacked(samples)
        if (count := len(arrays[0])) == len(rows):
            return Batch(len(all_rows), range(count), _forms(arrays), arrays, rows)
        if self.world.size > 1:
            raise ValueError(f"collate made {count} rows of {len(rows)} samples, so the ranks cannot share the batch")
        return Batch(count, range(count), _forms(arrays), arrays, None)

    def _choose_roles(self, example: Any) -> None:
        """Where the data set has told its inputs from its targets, that holds."""
        dataset, options, loss = self.dataset, self.options, Parameters(self.options.loss or cross_entropy)
        inputs, targets = options.inputs, options.targets
        if inputs is None and targets is None and not options.collate:
            if dataset._has_targets:
                is_pair = isinstance(example, tuple | list) and len(example) == 2
                inputs, targets = (0, 1) if is_pair else (None, None)
            elif isinstance(dataset._columns, tuple):
                targets = ()
            elif not dataset._is_wrapping and len(loss.required) < 2 and _is_array(example):
                example = np.empty(0)  # With no target wanted, parts of one shape are one array, as to NumPy.
        self.roles = Roles(example, inputs, targets, Parameters(self.transform or options.model), loss)


class Stream(Source):
    """An iterable's batches. Each rank has its own, and together they make a step's. `position` counts batches."""

    def __init__(self, iterable: Any, options: Options) -> None:
        if options.drop_last:
            raise ValueError("drop_last cannot change the batches of an iterable: give it to the loader")
        super().__init__(options, int(options.workers != 0))  # An iterator takes one caller at a time.
        self._iterable, self._is_done = iterable, False
        self._iterator: Iterator[Any] | None = None
        self.is_single_use = isinstance(iterable, Iterator)
        try:
            self._open(0)
            self._first = self._load(0, 0)
        except BaseException:
            self.close()
            raise
        if self._first is None:
            raise ValueError(f"the {type(iterable).__name__} gives no batches{'; is it used up?' * self.is_single_use}")
        self.example = self._first

    @property
    def is_done(self) -> bool:
        return self._is_done

    def counts(self) -> tuple[int, int | None]:
        try:
            return self.position, len(self._iterable)
        except TypeError:
            return self.position, None

    def rest_of(self, epoch: int, limit: int | None) -> Iterator[Batch]:
        first, self._first = self._first, None
        if not self.is_single_use and (first is None or epoch):
            first = None
            self._open(epoch)
        assert self._iterator is not None
        for _ in itertools.islice(self._iterator, max(self.position - (first is not None), 0)):
            pass  # A resumed run has had these.

        def load(number: int) -> Batch | None:
            return first if first and number == 0 else self._load(epoch, number)

        numbers = itertools.islice(itertools.count(self.position), limit)
        for batch in self.loader.results(functools.partial(load, number) for number in numbers):
            size = self.world.reduce(batch.size if batch else 0, operator.add)
            if not size:
                if not self.position:
                    raise ValueError(f"the {type(self._iterable).__name__} gave batches once, and now gives none")
                self._is_done = True
                return
            self.position += 1
            yield batch._replace(size=size) if batch else _without_samples(self.example, size)

    def recipe(self) -> dict[str, Any]:
        return {"kind of data": "an iterable", "batch size": getattr(self._iterable, "batch_size", None)}

    def rewind(self) -> None:
        self.position, self._is_done = 0, False

    def close(self) -> None:
        super().close()
        iterator, self._iterator = self._iterator, None
        if self.is_single_use:  # Its owner may go on with it.
            self._iterator = iterator
        elif isinstance(iterator, Generator):
            iterator.close()
        elif hasattr(iterator, "_shutdown_workers") and not getattr(self._iterable, "persistent_workers", False):
            # A DataLoader's workers and threads would live as long as a traceback holds its iterator.
            iterator._shutdown_workers()  # type: ignore[union-attr]

    def _open(self, epoch: int) -> None:
        self.close()
        source = self._iterable
        for part in (source, getattr(source, "sampler", None)) if self.options.seed is not None else ():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]
        if _samples.is_map_style(source) and not hasattr(source, "__iter__"):
            self._iterator = map(source.__getitem__, range(len(source)))
        else:
            self._iterator = iter(source if isinstance(source, Iterable) else source())

    def _load(self, epoch: int, number: int) -> Batch | None:
        assert self._iterator is not None
        try:
            if (batch := next(self._iterator, _END)) is _END:
                return None
            if self.options.collate:
                batch = self.options.collate(batch)
            elif getattr(getattr(self._iterable, "collate_fn", None), "__name__", "") == "default_collate":
                batch = _samples.map_parts(_with_samples_first, batch)
            if self.options.augment:
                _check_first_axes({f"part {place}": part for place, part in enumerate(_samples.parts_of(batch))})
                samples = _samples.samples_in(_samples.map_parts(_array_or_list, batch))
                places = ((self.world.rank, number, place) for place in itertools.count())
                arrays = self._stacked(self._augmented(samples, epoch, places))
            else:
                arrays = self._copied(batch)
        except Exception as error:
            error.add_note(f"while reading batch {number} of the {type(self._iterable).__name__}")
            raise
        return Batch(len(arrays[0]), range(len(arrays[0])), _forms(arrays), arrays, None)


def as_data(name: str, data: Any, options: Options) -> Any:
    """A `Dataset` if it has samples to pick from, or else what gives the batches."""
    if isinstance(data, Dataset):
        if options.size is None:
            raise TypeError("batch_size=None says that the data holds batches, and a gl.Dataset holds samples")
        return data
    is_arrays = _samples.is_in_memory(data) or (isinstance(data, tuple) and all(map(_samples.is_in_memory, data)))
    is_usable = _samples.is_map_style(data) or isinstance(data, Iterable) or callable(data)
    if is_arrays or isinstance(data, Mapping | str | bytes) or not is_usable:
        hint = "; choose one of its splits" * type(data).__name__.endswith("DatasetDict")
        raise TypeError(
            f"{name} is a gl.Dataset, which takes arrays, or else a map-style data set or an iterable of batches, "
            f"not {type(data).__name__}{hint}"
        )
    is_list = isinstance(data, list | tuple)
    if options.size is None or not _samples.is_map_style(data) or (is_list and data and _is_batch(data[0], options)):
        return data
    return Dataset._wrapping(data)


def source_of(data: Any, options: Options) -> Source:
    return Rows(data, options) if isinstance(data, Dataset) else Stream(data, options)


def is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None


def _own(share: slice) -> range:
    return range(share.start, share.stop)


def _forms(arrays: list[Array]) -> Forms:
    return tuple((array.shape[1:], natural_dtype(array)) for array in arrays)


def _without_samples(example: Batch, size: int) -> Batch:
    return Batch(size, range(0), example.forms, [array[:0] for array in example.arrays], None)


def _is_batch(item: Any, options: Options) -> bool:
    """Of a list's first item: whether its parts have one first axis, and one of them a second."""
    shapes = [getattr(part, "shape", ()) for part in _samples.parts_of(item) if _samples.holds_numbers(part)]
    return not options.collate and len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1


def _is_array(sample: Any) -> bool:
    try:
        return isinstance(sample, tuple | list) and _samples.is_numeric(np.asarray(sample))
    except ValueError:
        return False


def _bytes_of(part: Any) -> bytes:
    if isinstance(part, str):
        return part.encode(errors="replace")
    if isinstance(part, list):
        return b"".join(map(_bytes_of, part))
    return _samples.as_array(part).tobytes() if _samples.holds_numbers(part) else b""


def _check_first_axes(parts: dict[str, Any]) -> None:
    counts = {name: len(p) if isinstance(p, Sized) and getattr(p, "ndim", True) else None for name, p in parts.items()}
    if len(set(counts.values())) > 1 or not all(counts.values()):
        found = ", ".join(f"{name} has {'no axis' if count is None else count}" for name, count in counts.items())
        raise ValueError(
            f"the parts of a batch need a first axis that counts the same samples, and {found}; an iterable must "
            "give batches, not single samples"
        )


def _batch_array(part: Any, name: str) -> Array:
    if isinstance(part, list | tuple) or not _samples.is_numeric(array := _samples.as_array(part)):
        return _samples.stacked(part, name)
    return np.array(array, natural_dtype(array) if array.dtype == np.float64 else None, order="C")


def _array_or_list(part: Any, path: _samples.Path) -> Any:
    return part if isinstance(part, list | tuple) else _samples.as_array(part)


def _with_samples_first(part: Any, path: _samples.Path) -> Any:
    """PyTorch collates a column of lists, such as a Hugging Face table's, into a list of tensors."""
    is_turned = isinstance(part, list) and path and _samples.holds_numbers(part)
    return np.moveaxis(np.array(part), -1, 0) if is_turned else part
