"""Chat templates, with the conventions of transformers. A template comes from a stranger's file, so it runs in Jinja's
sandbox, and with a limit on its work, which the sandbox lacks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Work is counted in characters made. This much takes about a second, and real templates need a thousandth of it.
_BASE_WORK = 50_000_000
_WORK_PER_INPUT_CHARACTER = 1000
_WORK_PER_STEP = 100
_METER = "work left"  # Not a name that a template can assign to.
_SIZED = (str, bytes, list, tuple, dict, range)


def _spend(context: Context, work: int) -> None:
    meter = context[_METER]
    meter[0] -= work
    if meter[0] < 0:
        raise jinja2.TemplateError("it does far more work than a chat needs")


@jinja2.pass_context
def _metered(context: Context, value: Any) -> Any:
    if isinstance(value, int) and abs(value) > _BASE_WORK:  # As a width or a count, it would be too late to charge.
        _spend(context, abs(value))
    _spend(context, _WORK_PER_STEP + (len(value) if isinstance(value, _SIZED) else 0))
    return value


def _through_meter(node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, _METER, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Sends each turn of a loop, and each value that may be larger than its sources, through the meter."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.test = node.test and _through_meter(node.test)
                node.body.insert(0, nodes.ExprStmt(_through_meter(nodes.Const(0)), lineno=node.lineno))
            case nodes.Output():
                node.nodes = [part if _is_metered(part) else _through_meter(part) for part in node.nodes]
            case nodes.CallBlock():
                node.call = node.call.node  # type: ignore[assignment]  # Jinja takes only a bare call here.
            case nodes.Add() | nodes.Mul() | nodes.Pow() | nodes.Mod() | nodes.Concat() | nodes.Call() | nodes.Filter():
                return _through_meter(node)
            case nodes.Const(value=int(number)) if number > _BASE_WORK:
                return _through_meter(node)
        return node


def _is_metered(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == _METER


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Charges beforehand for the operators that can fill the memory in one step."""
        for count, other in ((left, right), (right, left)):
            if isinstance(count, int) and (operator == "**" or isinstance(other, _SIZED)):
                _spend(context, abs(count) * (len(other) if isinstance(other, _SIZED) else 1000))
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise jinja2.exceptions.SecurityError(f"the sandbox forbids {attribute!r} of a {type(obj).__name__}")


class _GenerationTag(Extension):
    """Marks the replies for transformers. Here it only gives its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters |= {"tojson": _to_json, _METER: _metered}
        del sandbox.globals["lipsum"]
        sandbox.globals |= {"raise_exception": _raise_exception, "tools": None, "documents": None, **named_tokens}
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            tree = sandbox.parse(source)
            _Metering().visit(tree).set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise ValueError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        work = _BASE_WORK + _WORK_PER_INPUT_CHARACTER * len(repr(messages))
        try:
            return self._template.render(
                {_METER: [work]}, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template can cause any that Python has.
            raise ValueError(f"the model's chat template failed: {str(error) or type(error).__name__}") from None
