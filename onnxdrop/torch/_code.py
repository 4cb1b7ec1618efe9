"""Reading a module's code, for the dropout that is no layer of its own."""

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

import torch
from torch import nn
from torch.nn import functional

from onnxdrop.torch._calls import DIVERTED

_CALLED: Final = {function.__name__ for function in DIVERTED}
# Keywords by which transformers and others hand a rate to their attention functions.
_RATE_KEYWORDS: Final = {"dropout", "dropout_p"}
_NOT_DIVERTED: Final = (functional.multi_head_attention_forward, torch.native_dropout, torch.dropout_)
_DRAWING: Final = {"rand", "rand_like", "bernoulli", "bernoulli_", "uniform_"}


@dataclass(frozen=True)
class Findings:
    """What a class's `forward` does, with the methods and functions that it names.

    Attributes:
        calls_dropout: it calls one of PyTorch's functions that an export can divert.
        only_dropout_reads_mode: `training` switches those calls, and nothing else.
        hides_dropout: in eval mode some dropout cannot be seen: it is skipped, has a rate of 0, or is not diverted.
        draws: it reads `training`, and draws the random numbers that a mask is made of.
    """

    calls_dropout: bool
    only_dropout_reads_mode: bool
    hides_dropout: bool
    draws: bool


@functools.lru_cache(maxsize=1024)
def read_class(kind: type) -> Findings:
    functions = _functions(kind)
    names = {name for function in functions for name in _names(function)}
    named = [each for function in functions for each in _named_functions(function)]
    calls, reads_mode = any(each in DIVERTED for each in named), "training" in names
    only_dropout = skips = False
    if calls and reads_mode:
        try:
            only_dropout, skips = _uses_of_mode([ast.parse(textwrap.dedent(inspect.getsource(f))) for f in functions])
        except (OSError, SyntaxError):
            # There is no source. Attention has no switch but its rate, so that is the likely use.
            skips = functional.scaled_dot_product_attention in named
    hides = (skips and not only_dropout) or any(each in _NOT_DIVERTED for each in named)
    return Findings(calls, only_dropout, hides, reads_mode and not names.isdisjoint(_DRAWING))


def _functions(kind: type) -> list[FunctionType]:
    classes = [each for each in kind.__mro__ if each is not nn.Module]

    def methods(name: str) -> Iterator[Any]:
        for each in classes:
            method = vars(each).get(name)
            if isinstance(method, FunctionType | staticmethod) and name != "__init__":
                yield inspect.unwrap(method)
                if "super" not in _names(inspect.unwrap(method)):
                    return

    found: list[FunctionType] = []
    waiting = list(methods("forward"))
    while waiting:
        function = waiting.pop()
        if isinstance(function, FunctionType) and function not in found:
            found.append(function)
            waiting += [method for name in _names(function) for method in methods(name)]
            waiting += [inspect.unwrap(each) for each in _named_functions(function) if not _is_pytorchs(each)]
    return found


def _is_pytorchs(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] == "torch"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(function: Any) -> set[str]:
    return (
        {name for code in _codes(function.__code__) for name in code.co_names}
        if inspect.isfunction(function)
        else set()
    )


def _named_functions(function: FunctionType) -> Iterator[Any]:
    """Those that it reaches by a name from outside it, perhaps through modules: `nn.functional.dropout`."""
    outer = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            outer[name] = cell.cell_contents
    value: Any = None
    for step in itertools.chain.from_iterable(map(dis.get_instructions, _codes(function.__code__))):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value = outer.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(step.argval)
        elif step.opname != "EXTENDED_ARG":
            value = None
        if inspect.isfunction(value) or inspect.isbuiltin(value):
            yield value


def _uses_of_mode(trees: list[ast.Module]) -> tuple[bool, bool]:
    """Whether `training` switches every dropout and nothing else, and whether it ever does so by more than a flag."""
    only_dropout, skips = True, False
    for tree in trees:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _settings(node)]
        guards = [node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp) and _reads(node.test)]
        explained: set[ast.AST] = set()
        for call in calls:
            settings = [each for setting in _settings(call) for each in _with_assignments(setting, tree)]
            around = [guard for guard in guards if call in ast.walk(guard)]
            explained |= {read for setting in settings for read in _reads(setting)}
            explained |= {read for guard in around if _only_drops(guard) for read in _reads(guard.test)}
            skips |= bool(around) or any(guard in ast.walk(setting) for guard in guards for setting in settings)
            # A dropout that is always on must stay so, and could not be told from the others.
            is_dropout = _name(call) in _CALLED - {"scaled_dot_product_attention"}
            only_dropout &= not is_dropout or bool(around) or any(map(_reads, settings))
        for guard in guards:
            assigned = {
                node.id for node in ast.walk(guard) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            }
            rates = {each.id for call in calls for each in _settings(call) if isinstance(each, ast.Name)}
            if assigned & rates:
                skips = True
                if assigned <= rates and all(isinstance(each, ast.Assign) for each in _branches(guard)):
                    explained |= set(_reads(guard.test))
        only_dropout &= explained.issuperset(_reads(tree))
    return only_dropout, skips


def _name(call: ast.Call) -> str:
    """Empty for a layer, such as `self.dropout`."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    return "" if owner.partition(".")[0] in ("self", "module") else name


def _settings(call: ast.Call) -> list[ast.expr]:
    """The arguments that give a dropout's rate and switch it."""
    keywords = [each.value for each in call.keywords if each.arg in _RATE_KEYWORDS]
    if _name(call) == "scaled_dot_product_attention":
        return [*call.args[4:5], *keywords]
    if _name(call) in _CALLED:
        return [*call.args[1:], *(each.value for each in call.keywords if each.arg != "input")]
    return keywords


def _with_assignments(setting: ast.expr, tree: ast.Module) -> list[ast.expr]:
    """For a variable, also the values that it is given."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    return [setting, *(each.value for each in assignments if ast.unparse(each.targets[0]) == ast.unparse(setting))]


def _branches(guard: ast.If | ast.IfExp) -> list[ast.AST]:
    return [*guard.body, *guard.orelse] if isinstance(guard, ast.If) else [guard.body, guard.orelse]


def _only_drops(guard: ast.If | ast.IfExp) -> bool:
    """Whether it reads `x = dropout(x, ...)` under an `if`, or `dropout(x, ...) if ... else x`."""
    if isinstance(guard, ast.IfExp):
        pairs = [(guard.orelse, guard.body)]
    elif guard.orelse or not all(isinstance(each, ast.Assign) for each in guard.body):
        return False
    else:
        pairs = [(each.targets[0], each.value) for each in guard.body if isinstance(each, ast.Assign)]
    return all(
        isinstance(call, ast.Call)
        and _name(call) in _CALLED
        and [ast.unparse(x)] == list(map(ast.unparse, call.args[:1]))
        for x, call in pairs
    )


def _reads(node: ast.AST) -> list[ast.AST]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "training"]
