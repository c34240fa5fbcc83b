"""Getting a PyTorch module's own parameters back from the file that it was exported to.

The default exporter folds arithmetic on small weights, drops zero biases, stores equal tensors once, and then merges
equal nodes. None of that changes a result, and all of it changes training. Its metadata still lists the module's
tensors, what each initializer was folded from, and for each node the PyTorch call and the module that it came from.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto

from .. import _ops as gl
from .._arrays import Array
from ._program import Node, Parser, Program
from ._values import FLOAT_DTYPES

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL, _SCOPES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.name_scopes"
_FACTORIES = r"(new_)?(scalar_tensor|ones|zeros|full|empty|arange|linspace|eye|lifted_tensor|lift_fresh).*"
_RESHAPES = {"val", "view", "reshape", "unsqueeze", "squeeze", "flatten", "clone", "contiguous", "to", "alias"}
_TRANSPOSES = {"t", "numpy_t", "m_t", "permute", "transpose"}
_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # PyTorch's number for each of ONNX's gates.


# For each value, the initializers that hold it, and how it is taken from each.
Origins = dict[str, dict[str, Callable[[Any], Any]]]


class _Source(NamedTuple):
    """The PyTorch call that a node is part of."""

    name: str
    op: str
    arguments: list[str]
    module: str  # The innermost one's path, with a dot at its end unless it is the root.


def without_copies(program: Program, arrays: dict[str, Array], initializers: set[str]) -> Program:
    """The older exporter also stores equal weights once, and gives the others as Identity nodes."""
    nodes = []
    for node in program.nodes:
        if node.op == "Identity" and node.inputs[0] in initializers:
            arrays[node.outputs[0]] = arrays[node.inputs[0]]
            initializers.add(node.outputs[0])
        else:
            nodes.append(node)
    return replace(program, nodes=nodes)


class Recovery:
    """Binds each use of an initializer to the tensor that PyTorch used there, and adds those to the parser's."""

    def __init__(self, graph: GraphProto, parser: Parser) -> None:
        signature = "".join(entry.value for entry in graph.metadata_props if entry.key == _SIGNATURE)
        entries = re.findall(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*)'", signature, re.M)
        self.applies = ": USER_OUTPUT" in signature and any(node.metadata_props for node in graph.node)
        self.origins: Origins = {}
        self.parameters = dict.fromkeys(path for _, kind, path in entries if kind == "PARAMETER")
        self._arguments = {argument: path for argument, _, path in entries}
        self.paths = dict.fromkeys(self._arguments.values())
        self._parser, self._file = parser, parser.constants
        self._history = {
            value.name: re.findall(r"'([^']*)'", entry.value)
            for value in (*graph.value_info, *graph.initializer)
            for entry in value.metadata_props
            if entry.key == "pkg.onnxscript.optimizer.folded_from"
        }
        self._added: list[Node] = []
        self._wholes: dict[tuple[str, str], str] = {}
        # The module's tensors that nothing in the file is known to stand for.
        self._lost = {path: None for path in self.paths if path not in self._file}
        for name in self._history.keys() & self._file.keys():
            self._found(*self._history[name])

    def restored(self, program: Program) -> Program:
        self._file = dict(self._parser.constants)
        nodes, calls, users = list(program.all_nodes()), defaultdict(list), dict[str, Node]()
        for node in reversed(nodes):  # The optimizer's own nodes have no metadata, and belong where they are used.
            if _CALL not in node.metadata and (user := next(filter(None, map(users.get, node.outputs)), None)):
                node.metadata = {_SCOPES: user.metadata.get(_SCOPES, "")}
            users.update(dict.fromkeys(filter(None, node.inputs), node))
        for node in nodes:
            calls[node.metadata.get(_CALL) or id(node)].append(node)
        self._computed = {*program.inputs, *(name for node in nodes for name in node.outputs)}
        self._live = self._computed | {_source(node).name for node in nodes}  # The PyTorch values that are not folded.
        self._bind_unnamed([use for call in calls.values() for use in self._bind_named(call)])
        for node in nodes:
            if node.op == "Identity" and node.inputs and node.outputs and node.inputs[0] in self.origins:
                self.origins[node.inputs[0]][node.outputs[0]] = lambda value: value  # See without_copies.
        self._file = {}
        return replace(program, nodes=self._unmerged(self._added + program.nodes))

    def _bind_named(self, nodes: list[Node]) -> list[tuple[Node, int, str | None]]:
        """Binds the tensors that a call names. Returns the other uses, each with the folded argument it may be."""
        _, op, arguments, module = _source(nodes[0])
        arguments = arguments[1:] + arguments[:1] if op in ("addmm", "baddbmm", "addmv") else arguments
        named = [self._arguments[argument] for argument in arguments if argument in self._arguments]
        uses = [(node, slot) for node in nodes for slot, name in enumerate(node.inputs) if self._is_float(name)]
        made = {name for node in nodes for name in node.outputs}
        computed = [name for node in nodes for name in node.inputs if name and name not in made | self._file.keys()]
        if _CALL not in nodes[0].metadata:
            return [(node, slot, f"val_{id(node)}") for node, slot in uses]
        self._found(*named)
        for path in named:  # A tied tensor goes by one of its paths, so the others are not lost.
            if (alias := module + path.rpartition(".")[2]) in self._lost:
                self._found(*(p for p in self._lost if p.startswith(_prefixes(path, alias)[1])))
        if op in ("lstm", "gru"):
            return [(*use, None) for use in uses if not self._bind_gates(*use, nodes, arguments)]
        last, is_fused = nodes[-1], "batch_norm" in op and nodes[-1].op in ("Conv", "ConvTranspose", "Gemm")
        if is_fused:  # The norm is folded into the weight and bias before it, which train in its place.
            for node, slot in uses:
                self._bind_whole(node, slot, f"{named}{slot}", is_trained=True)
            uses, named = [], [path for path in named[1:2] if path in self.parameters]
        has_bias = named if is_fused else arguments[2:] and arguments[2] in self._arguments
        if last.op in ("Conv", "ConvTranspose", "Gemm") and len(last.inputs) == 2 and has_bias:
            self._add_zero_bias(last, named.pop())
        # Where a call has more constants than named tensors, the exporter's own come first.
        certain = [use for use in uses if set(self._sources(use[0].inputs[use[1]])) & set(named)]
        chosen = certain if len(certain) == len(named) < len(uses) else uses[max(len(uses) - len(named), 0) :]
        for (node, slot), path in zip(chosen, named, strict=False):
            value = node.inputs[slot]
            if (op, node.op, slot) == ("linear", "MatMul", 1):
                self._bind(node, slot, [path], lambda _, w: w.T, lambda w: w.T)
            elif op in ("group_norm", "prelu") and node.op in ("Mul", "Add", "PRelu"):
                self._bind_reshaped(node, slot, path)
            elif value in self.paths and self._file.get(path, self._file[value]).shape == self._file[value].shape:
                self._bind(node, slot, [path])
            else:
                self._bind_whole(node, slot, f"{path} {op}", path in self.parameters)
        others = [name for name in arguments if name not in self._arguments and not re.fullmatch(_FACTORIES, name)]
        folded = [name for name in others if name not in self._live] if len(others) > len(set(computed)) else []
        return [
            (node, slot, next((name for name in arguments[slot:] + folded if name in folded), None))
            for node, slot in uses
            if not any(node is other and slot == place for other, place in chosen)
        ]

    def _bind_unnamed(self, uses: list[tuple[Node, int, str | None]]) -> None:
        """A folded argument's name does not say what it was folded from. An initializer's first use is the one that
        its history describes, and a later one is a tensor that the module around it has lost."""
        first = {initializer for origin in self.origins.values() for initializer in origin}
        bound: dict[tuple[str, str], str] = {}
        for node, slot, argument in sorted(uses, key=lambda use: use[2] is None):
            value, module = node.inputs[slot], _source(node).module
            paths = self._sources(value)
            is_spoken_for = value in first or not self.origins.keys().isdisjoint(paths)
            if (argument is None and is_spoken_for) or not (paths or module):  # A number in a formula.
                self._bind_whole(node, slot, "", is_trained=False)
                continue
            lost = [path for path in self._lost if path.rpartition(".")[0] == module[:-1] and argument]
            lost.sort(key=lambda path: not any(own.endswith("." + path[len(module) :]) for own in paths))
            known = bound.get((value, argument or "")) or (None if lost else bound.get((value, module)))
            if value in first and lost and not known:
                paths = lost[:1]
                self._found(*paths)
            first.add(value)
            if known:
                node.inputs[slot] = known
            else:
                self._bind_folded(node, slot, paths, [argument or "val", *self._history.get(value, ())])
            bound[value, argument or ""] = bound[value, module] = node.inputs[slot]

    def _bind_folded(self, node: Node, slot: int, paths: list[str], history: list[str]) -> None:
        array = self._file[node.inputs[slot]]
        steps = {_stem(name) for name in history if name not in self.paths} - _RESHAPES
        is_trained = any(path in self.parameters for path in paths)
        if len(paths) != 1:
            self._bind_whole(node, slot, str(paths) if paths else "", is_trained)
        elif not steps and node.inputs[slot] in self.paths:
            self._bind(node, slot, paths)
        elif not steps:
            self._bind_reshaped(node, slot, paths[0])
        elif len(steps) == 1 and steps <= _TRANSPOSES and array.ndim == 2:
            self._bind(node, slot, paths, lambda _, w: w.T, lambda w: w.T)
        elif steps <= {"expand", "repeat"} and array.ndim and (array == array[:1]).all():  # One row for the batch.
            self._bind(node, slot, paths, lambda _, w: w[:1], lambda w: gl.broadcast_to(w, array.shape))
        else:
            self._bind_whole(node, slot, f"{paths}{sorted(steps)}", is_trained)

    def _bind_reshaped(self, node: Node, slot: int, path: str) -> None:
        shape = (array := self._file[node.inputs[slot]]).shape
        own = (-1,) if array.size in shape else shape
        self._bind(node, slot, [path], lambda _, w: w.reshape(own), lambda w: w.reshape(shape))

    def _bind_gates(self, node: Node, slot: int, nodes: list[Node], arguments: list[str]) -> bool:
        """ONNX stacks a recurrent layer's directions and its two biases, and has the gates in another order."""
        layers = [other for other in nodes if other.op in _GATE_ORDERS]
        weights = [
            self._arguments[name]
            for name in arguments
            if re.search("(weight|bias)_[ih]h", self._arguments.get(name, ""))
        ]
        if node.op not in _GATE_ORDERS or not 1 <= slot <= 3 or not weights:
            return node.inputs[slot] in self.parameters and self._bind(node, slot, [node.inputs[slot]])
        order, shape = _GATE_ORDERS[node.op], self._file[node.inputs[slot]].shape
        layer = np.reshape(weights, (len(layers), shape[0], -1))[[other is node for other in layers]][0]
        paths = (layer[:, 2:] if slot == 3 else layer[:, slot - 1]).ravel().tolist()
        gates = (len(paths), len(order), -1)
        return self._bind(
            node,
            slot,
            paths,
            lambda place, w: w.reshape(gates)[place][np.argsort(order)].reshape(-1, *shape[2:]),
            lambda *parts: gl.take(gl.stack(parts).reshape(gates), order, 1).reshape(shape),
        )

    def _bind(
        self,
        node: Node,
        slot: int,
        paths: list[str],
        part: Callable[[int, Any], Any] = lambda _, w: w,
        join: Callable[..., Any] | None = None,
    ) -> bool:
        """`part` takes each of the tensors from the initializer in this slot, and `join` makes it from them."""
        value = node.inputs[slot]
        for place, path in enumerate(paths):
            array = part(place, self._file[value])
            if not self._store(path, array):  # Whatever the metadata suggests, the file's results must not change.
                return self._bind_whole(node, slot, f"not {path}", path in self.parameters)
            self.origins.setdefault(path, {})[value] = partial(_take, part, place, self._parser.constants[path].shape)
        node.inputs[slot] = paths[0]
        if join:
            node.inputs[slot] = self._parser.unique(value)
            self._added.append(Node("Apply", paths, [node.inputs[slot]], 0, {"function": join}, metadata=node.metadata))
        return True

    def _bind_whole(self, node: Node, slot: int, identity: str, is_trained: bool) -> bool:
        """For what cannot be traced back to one tensor. Uses share a value if they have the same identity."""
        value = node.inputs[slot]
        if (value, identity) not in self._wholes:
            is_taken = value in self.origins or (value in self.paths and not (identity and is_trained))
            name = self._wholes[value, identity] = self._parser.unique(value) if is_taken else value
            self.parameters.update(dict.fromkeys([name] * is_trained))
        return self._bind(node, slot, [self._wholes[value, identity]])

    def _add_zero_bias(self, node: Node, path: str) -> None:
        weight, settings = self._parser.constants.get(node.inputs[1]), node.attributes
        if weight is not None and weight.ndim > 1:
            is_first = node.op == "Conv" or settings.get("transB")
            size = weight.shape[0] if is_first else weight.shape[1] * settings.get("group", 1)
            node.inputs.extend([path] * self._store(path, np.zeros(size, weight.dtype)))

    def _unmerged(self, nodes: list[Node]) -> list[Node]:
        """Equal layers on one input are merged into the first. Each of the others gets its copy of the nodes."""
        lost = [path for path in self._lost if path in self.parameters]
        modules = {_source(node).module for node in nodes}
        makers: dict[str, Node] = {}
        behind = {path: path for path in self.parameters}  # The nearest parameter that a value is computed from.
        copies: dict[tuple[str, str], str] = {}
        siblings: dict[str, tuple[str, str]] = {}
        result: list[Node] = []

        def copy(name: str, old: str, new: str) -> str:
            twin = new + name.removeprefix(old)
            if (name, new) not in copies and name.startswith(old) and twin in lost and name in self._parser.constants:
                copies[name, new] = twin if self._store(twin, self._parser.constants[name]) else name
                self.origins.setdefault(twin, self.origins.get(name, {}))
            elif (name, new) not in copies and name in makers and _source(maker := makers[name]).module.startswith(old):
                inputs = [copy(other, old, new) for other in maker.inputs]
                outputs = [self._parser.unique(o) if o and inputs != maker.inputs else o for o in maker.outputs]
                copies.update(((output, new), own) for output, own in zip(maker.outputs, outputs, strict=True))
                result.extend([replace(maker, inputs=inputs, outputs=outputs)] * (inputs != maker.inputs))
            return copies.get((name, new), name)

        def twins(name: str, user: str) -> list[tuple[str, str]]:
            """Pairs of a module that makes `name` outside `user` and one that has lost its parameter, nearest first."""
            home, pairs = _source(makers[name]).module, (_prefixes(behind[name], path) for path in lost)
            found = [(old, new) for old, new in pairs if home.startswith(old) and not user.startswith(old)]
            return sorted(found, key=lambda p: (p[0].count(".") != p[1].count("."), -len(_shared(*p)), len(p[0])))

        for node in nodes:
            (_, _, arguments, module), given = _source(node), list(node.inputs)
            for slot, name in enumerate(given if lost else ()):
                if name not in makers or name not in behind:
                    continue
                pairs, maker = list(twins(name, module)), _source(makers[name])
                pair = next((pair for pair in pairs if module.startswith(pair[1])), None)
                wanted = [a for a in arguments if _stem(a) == _stem(maker.name)] if arguments else node.outputs
                argument = wanted[min(given[:slot].count(name), len(wanted) - 1)] if wanted else maker.name
                if not pair and (argument not in self._live or not arguments):  # A layer with no node left.
                    gone = (pair for pair in pairs if not any(other.startswith(pair[1]) for other in modules))
                    if pair := siblings.get(argument) or next(gone, None):
                        siblings[argument] = pair
                        modules.add(pair[1])
                node.inputs[slot] = copy(name, *pair) if pair else name
            nearest = sorted((name for name in node.inputs if name in behind), key=lambda name: name in makers)
            makers.update(dict.fromkeys(filter(None, node.outputs), node))
            behind.update(dict.fromkeys(node.outputs, behind[nearest[0]]) if nearest else {})
            result.append(node)
        return result

    def _store(self, path: str, array: Array) -> bool:
        """Fails if the name already stands for other numbers."""
        if path in self._computed:
            return False
        held = self._parser.constants.setdefault(path, array)
        return held is array or (held.dtype == array.dtype and held.tobytes() == array.tobytes())

    def _is_float(self, name: str) -> bool:
        return name in self._file and self._file[name].dtype.name in FLOAT_DTYPES

    def _sources(self, value: str) -> list[str]:
        return [name for name in (value, *self._history.get(value, ())) if name in self.paths]

    def _found(self, *paths: str) -> None:
        for path in paths:
            self._lost.pop(path, None)


def _source(node: Node) -> _Source:
    text = node.metadata.get(_CALL, "")
    name, *arguments = re.findall(r"%(\w+)", text) or [""]
    module = "".join(re.findall(r"'([^']*)'", node.metadata.get(_SCOPES, ""))[-2:-1])
    return _Source(name, "".join(re.findall(r"aten\.(\w+)", text)[:1]), arguments, module and f"{module}.")


def _take(part: Callable[[int, Any], Any], place: int, shape: tuple[int, ...], value: Any) -> Any:
    return part(place, value).reshape(shape)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _shared(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _prefixes(first: str, second: str) -> tuple[str, str]:
    """Two paths without the parts that they both end in."""
    shared = len(".".join(_shared(first.split(".")[::-1], second.split(".")[::-1])))
    return first[: len(first) - shared], second[: len(second) - shared]
