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
_ATTENTION: Final = functional.scaled_dot_product_attention.__name__
_DRAWING_FUNCTIONS: Final = (torch.rand, torch.rand_like)
_DRAWING_METHODS: Final = {"bernoulli", "bernoulli_", "uniform_"}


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
    attends = _ATTENTION in names or functional.scaled_dot_product_attention in named
    calls, reads_mode = attends or any(each in DIVERTED for each in named), "training" in names
    only_dropout = skips = False
    if calls and reads_mode:
        try:
            only_dropout, skips = _uses_of_mode([ast.parse(textwrap.dedent(inspect.getsource(f))) for f in functions])
        except (OSError, SyntaxError):
            # There is no source. Attention has no switch but its rate, so that is the likely use.
            skips = attends
    hides = (skips and not only_dropout) or any(each in _NOT_DIVERTED for each in named)
    draws = any(each in _DRAWING_FUNCTIONS for each in named) or not names.isdisjoint(_DRAWING_METHODS)
    return Findings(calls, only_dropout, hides, draws and reads_mode)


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
    uses = [_uses_in(tree) for tree in trees]
    return all(only_dropout for only_dropout, _ in uses), any(skips for _, skips in uses)


def _uses_in(tree: ast.Module) -> tuple[bool, bool]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _settings(node)]
    guards = [node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp) and _reads(node.test)]
    settings = [each for call in calls for setting in _settings(call) for each in _with_assignments(setting, tree)]
    rates = {each.id for each in settings if isinstance(each, ast.Name)}
    guarded = {node for guard in guards for node in ast.walk(guard) if isinstance(node, ast.expr)}

    harmless = [guard.test for guard in guards if _only_drops(guard) or _only_sets(guard, rates)]
    explained = {read for each in (*settings, *harmless) for read in _reads(each)}
    # A dropout that can be on in eval mode must stay so, and could not be told from the others.
    is_ever_on = any(
        _name(call) in _CALLED - {_ATTENTION} and call not in guarded and not any(map(_reads, _settings(call)))
        for call in calls
    ) or any(isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) and _reads(node) for node in ast.walk(tree))
    skips = not guarded.isdisjoint([*calls, *(node for setting in settings for node in ast.walk(setting))])
    return explained.issuperset(_reads(tree)) and not is_ever_on, skips


def _name(call: ast.Call) -> str:
    """Empty for a layer, such as `self.dropout`."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    return "" if owner.partition(".")[0] in ("self", "module") else name


def _settings(call: ast.Call) -> list[ast.expr]:
    """The arguments that give a dropout's rate and switch it."""
    keywords = [each.value for each in call.keywords if each.arg in _RATE_KEYWORDS]
    if _name(call) == _ATTENTION:
        return [*call.args[4:5], *keywords]
    if _name(call) in _CALLED:
        return [*call.args[1:], *(each.value for each in call.keywords if each.arg != "input")]
    return keywords


def _with_assignments(setting: ast.expr, tree: ast.Module) -> list[ast.expr]:
    """For a variable, also the values that it is given."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    return [setting, *(each.value for each in assignments if ast.unparse(each.targets[0]) == ast.unparse(setting))]


def _only_sets(guard: ast.If | ast.IfExp, rates: set[str]) -> bool:
    """Whether it assigns nothing but `rates`, and `requires_grad`, which changes no value."""
    if not isinstance(guard, ast.If):
        return False
    targets = [
        ast.unparse(each.targets[0]) if isinstance(each, ast.Assign) else "" for each in guard.body + guard.orelse
    ]
    return all(target in rates or target.endswith(".requires_grad") for target in targets)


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
