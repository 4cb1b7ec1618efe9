"""The operators of `ai.onnxdrop.mc` in standard operators, with the results of `onnxdrop.reference.reducer`.

A function is written for the settings that the model's nodes have. Where there are several, an If on the attributes
chooses among them, and is folded away when the model loads. Every constant fits float32, in which some runtimes
compute float64.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple

import numpy as np

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.view import Node
from onnxdrop.passes.portable.definition import Definition
from onnxdrop.reference.reducer import SLACK
from onnxdrop.schema import Reading

# The first in which ReduceMax takes its axes as an input.
_OPSET: Final = 18
_CHOICES: Final = {"reading": range(len(Reading)), "squares": range(2), "checked": range(2)}
ATTRIBUTES: Final = tuple(_CHOICES)

_CONSTANTS: Final = {
    **{f"V{value}": np.array([value], np.int64) for value in range(3)},
    "FLAT": np.array([-1], np.int64),
    "BEYOND": np.array([2**31 - 1], np.int64),
    "ONE_PLANE": np.array([0, 1, 0], np.int64),
    "THREE_PLANES": np.array([0, 3, 0], np.int64),
    "NIL": np.float64(0),
    "HALF": np.float64(0.5),
    "UNIT": np.float64(1),
    "NAN": np.float64(np.nan),
    "SLACK": np.float64(SLACK),
    "TINY": np.float64(1e-37),
    # The exponential of LOW is 0, so these can stand in for infinities, which would give NaN when multiplied by 0.
    "LOW": np.float64(-1000),
    "HIGH": np.float64(1000),
}


class _Setting(NamedTuple):
    reading: Reading
    squares: int = 0
    checked: int = 0

    @property
    def code(self) -> int:
        return (self.reading * 2 + self.squares) * 2 + self.checked


def definitions(nodes: Iterable[Node]) -> list[Definition]:
    """The functions that serve the reducer's nodes among `nodes`."""
    own = [node for node in nodes if node.domain == schema.MC_DOMAIN]
    found = []
    for name, attributes, tensors, write in (
        (schema.ACCUMULATE, ATTRIBUTES, "(X, sums) => (new_sums)", _accumulate),
        (schema.STATISTICS, ATTRIBUTES[:2], f"(sums) => ({', '.join(schema.STATISTICS_FIELDS)})", _statistics),
    ):
        if settings := {each for node in own if node.op == name for each in _settings(node, attributes)}:
            signature, body = f"<{', '.join(attributes)}> {tensors}", write(sorted(settings))
            found.append(Definition(schema.MC_DOMAIN, name, _OPSET, signature, body, _CONSTANTS))
    return found


def _settings(node: Node, attributes: Sequence[str]) -> list[_Setting]:
    """A node has several only inside a function, whose caller gives it an attribute."""

    def values(name: str) -> Sequence[int]:
        attribute, choices = node.attribute(name), _CHOICES[name]
        if attribute is not None and attribute.ref_attr_name:
            return choices
        value = node.literal(name, 0)
        if not isinstance(value, int) or value not in choices:
            raise ModelError(
                f"the {node.op} node {node.label!r} expects a {name!r} from 0 to {choices[-1]}, but has {value!r}. "
                "Export the model again."
            )
        return [value]

    return [_Setting(Reading(reading), *flags) for reading, *flags in itertools.product(*map(values, attributes))]


def _choose(
    settings: Sequence[_Setting],
    attributes: Sequence[str],
    outputs: Sequence[str],
    write: Callable[[_Setting], str],
) -> str:
    """Nodes that make `outputs` as `write` does for the calling node's setting. `settings` are sorted."""

    def among(some: Sequence[_Setting]) -> tuple[str, Sequence[str]]:
        if len(some) == 1:
            # A branch's tensors may not have the names of an enclosing graph's.
            suffix = f"_for_{some[0].code}"
            text = re.sub(rf"\b({'|'.join(outputs)})\b", rf"\1{suffix}", write(some[0]))
            return text, [name + suffix for name in outputs]
        middle = len(some) // 2
        code = some[middle].code
        names = outputs if len(some) == len(settings) else [f"{name}_{code}" for name in outputs]
        (low, low_names), (high, high_names) = among(some[:middle]), among(some[middle:])
        text = f"""
            limit_{code} = Constant <value_int = {code}> ()
            below_{code} = Less (code, limit_{code})
            {", ".join(names)} = If (below_{code}) <
                then_branch = below_{code} () => ({", ".join(low_names)}) {{ {low} }},
                else_branch = from_{code} () => ({", ".join(high_names)}) {{ {high} }}
            >
        """
        return text, names

    if len(settings) == 1:
        return write(settings[0])
    given = "".join(
        f"given_{name} = Constant <value_int{f': int = @{name}' if name in attributes else ' = 0'}> ()\n"
        for name in ATTRIBUTES
    )
    return f"""
        {given}
        doubled_reading = Add (given_reading, given_reading)
        half_code = Add (doubled_reading, given_squares)
        even_code = Add (half_code, half_code)
        code = Add (even_code, given_checked)
        {among(settings)[0]}
    """


def _accumulate(settings: Sequence[_Setting]) -> str:
    return f"""
        x = Cast <to = 11> (X)
        # A sum, so that no samples give zeros.
        leading = Slice (x, V0, V1, V0)
        head = ReduceSum <keepdims = 0> (leading, V0)
        {_choose(settings, ATTRIBUTES, ["rest"], _further_planes)}

        sample_shape = Shape (head)
        rest_shape = Shape (rest)
        moment_planes = Mul (sample_shape, THREE_PLANES)
        common_planes = Add (moment_planes, ONE_PLANE)
        wanted = Add (rest_shape, common_planes)
        held = Shape (sums)
        held_groups = Gather (held, V0)
        starts = Equal (held_groups, V0)
        wanted_size = ReduceProd (wanted)
        missing = Where (starts, wanted_size, V0)
        zeros = Expand (NIL, missing)
        flat = Reshape (sums, FLAT)
        filled = Concat <axis = 0> (flat, zeros)
        # Sums of another shape might broadcast, so Reshape is made to refuse them.
        agrees = Equal (held, wanted)
        fits = Or (agrees, starts)
        demanded = Where (fits, wanted, BEYOND)
        before = Reshape <allowzero = 1> (filled, demanded)

        classes = Gather (sample_shape, V1)
        shift_end = Add (classes, V1)
        count = Slice (before, V0, V1, V1)
        old_shift = Slice (before, V1, shift_end, V1)
        is_new = Equal (count, NIL)
        new_shift = Where (is_new, head, NIL)
        shift = Add (old_shift, new_shift)
        {_difference("x", "shift", "moved")}
        first = ReduceSum <keepdims = 0> (moved, V0)
        second = ReduceSumSquare <keepdims = 0> (moved, V0)
        samples = Shape <end = 1> (x)
        real_samples = Cast <to = 11> (samples)
        count_shape = Shape (count)
        counted = Expand (real_samples, count_shape)
        terms = Concat <axis = 1> (counted, new_shift, first, second, rest)
        new_sums = Add (before, terms)
    """


def _further_planes(setting: _Setting) -> str:
    """x [samples, groups, classes, places] -> rest [groups, planes, places], the sums that follow the moments."""
    if setting.reading == Reading.VALUES:
        return "rest = Slice (head, V0, V0, V1)"
    if setting.reading == Reading.DIRECTIONS:
        text = """
            squared_norm = ReduceSumSquare (x, V2)
            norm = Sqrt (squared_norm)
            is_null = Equal (norm, NIL)
            divisor = Where (is_null, UNIT, norm)
            unit = Div (x, divisor)
            directed = Where (is_null, NIL, UNIT)
        """
        names = ["unit", "directed"]
    else:
        text = _distribution(setting) + "squares = Mul (probs, probs)\n" * setting.squares
        names = ["probs", "entropy", *["squares"] * setting.squares]
    text += "".join(f"all_{name} = ReduceSum <keepdims = 0> ({name}, V0)\n" for name in names)
    return f"{text} rest = Concat <axis = 1> ({', '.join(f'all_{name}' for name in names)})"


def _distribution(setting: _Setting) -> str:
    """x -> probs, entropy."""
    if setting.reading == Reading.LOGITS:
        return f"""
            top = ReduceMax (x, V2)
            {_difference("x", "top", "whole_gaps")}
            gaps = Max (whole_gaps, LOW)
            powers = Exp (gaps)
            total = ReduceSum (powers, V2)
            probs = Div (powers, total)
            weighted = Mul (gaps, probs)
            mean_gap = ReduceSum (weighted, V2)
            log_total = Log (total)
            entropy = Sub (log_total, mean_gap)
        """
    if setting.reading == Reading.INDEPENDENT_LOGITS:
        # onnxruntime's Sigmoid rounds small probabilities to 0.
        return """
            whole_size = Abs (x)
            size = Min (whole_size, HIGH)
            gap = Neg (size)
            odds = Exp (gap)
            total = Add (odds, UNIT)
            is_unlikely = Less (x, NIL)
            powers = Where (is_unlikely, odds, UNIT)
            probs = Div (powers, total)
            weighted = Mul (size, odds)
            mean_gap = Div (weighted, total)
            log_total = Log (total)
            entropy = Add (log_total, mean_gap)
        """
    logarithmic = setting.reading == Reading.INDEPENDENT_LOG_PROBABILITIES
    raw, clipped = "raw" if logarithmic else "x", "clipped" if setting.checked else "probs"
    text = "raw = Exp (x)\n" * logarithmic + f"floored = Max ({raw}, NIL) {clipped} = Min (floored, UNIT)\n"
    if setting.checked:
        text += f"excess = Sub ({raw}, clipped) stray = Abs (excess)\n"
        if not setting.reading.is_independent:
            text += """
                farthest = ReduceMax (stray, V2)
                # Infinities of both signs would sum to NaN.
                bounded = Max (x, LOW)
                total = ReduceSum (bounded, V2)
                surplus = Sub (total, UNIT)
                unsummed = Abs (surplus)
                worst = Max (farthest, unsummed)
            """
        text += f"""
            is_wrong = Greater ({"stray" if setting.reading.is_independent else "worst"}, SLACK)
            probs = Where (is_wrong, NAN, clipped)
        """
    return text + _entropy(setting.reading, axis=2)


def _statistics(settings: Sequence[_Setting]) -> str:
    return _choose(settings, ATTRIBUTES[:2], schema.STATISTICS_FIELDS, _fields)


def _fields(setting: _Setting) -> str:
    reading = setting.reading
    # 1 for the planes that each class has, and 0 for a plane that the classes share.
    planes = {"count": 0, "shift": 1, "first": 1, "second": 1}
    made = {"mean", "variance", "std", "stderr"}
    text = f"""
        offset = Div (first, count)
        centre = Add (shift, offset)
        is_infinite = IsInf (shift)
        mean = Where (is_infinite, shift, centre)
        freedom = Sub (count, UNIT)
        {_variance("first", "second", "variance")}
        std = Sqrt (variance)
        root_count = Sqrt (count)
        stderr = Div (std, root_count)
    """
    if reading == Reading.DIRECTIONS:
        planes |= {"unit": 1, "directed": 0}
        made |= {"angular_spread"}
        text += _ANGULAR_SPREAD
    elif reading != Reading.VALUES:
        planes |= {"all_probs": 1, "all_entropy": int(reading.is_independent)}
        made |= {"probs", "entropy", "mutual_information"}
        text += f"""
            mean_probs = Div (all_probs, count)
            probs = Min (mean_probs, UNIT)
            {_entropy(reading, axis=1)}
            expected = Div (all_entropy, count)
            gain = Sub (entropy, expected)
            floored = Max (gain, NIL)
            information = Min (floored, entropy)
            {"" if reading.is_independent else "spread = ReduceSum (second, V1)"}
            varies = Sign ({"second" if reading.is_independent else "spread"})
            mutual_information = Mul (information, varies)
        """
        if setting.squares:
            planes |= {"all_squares": 1}
            made |= {"probs_stderr"}
            text += f"""
                {_variance("all_probs", "all_squares", "probs_variance")}
                probs_std = Sqrt (probs_variance)
                probs_stderr = Div (probs_std, root_count)
            """
    text += "".join(f"{name} = Slice (sums, V0, V0, V1)\n" for name in schema.STATISTICS_FIELDS if name not in made)
    each = sum(planes.values())
    return f"""
        planes = Shape <start = 1, end = 2> (sums)
        shared = Constant <value_ints = [{len(planes) - each}]> ()
        each = Constant <value_ints = [{each}]> ()
        unshared = Sub (planes, shared)
        classes = Div (unshared, each)
        widths = Concat <axis = 0> ({", ".join("classes" if wide else "V1" for wide in planes.values())})
        {", ".join(planes)} = Split <axis = 1> (sums, widths)
        {text}
    """


# onnxruntime has Acos and Asin for float32 alone, which would round a length near 1. The half angle's sine is near 0.
_ANGULAR_SPREAD: Final = """
    squared_length = ReduceSumSquare (unit, V1)
    whole_length = Sqrt (squared_length)
    length = Div (whole_length, directed)
    shortfall = Sub (UNIT, length)
    versine = Max (shortfall, NIL)
    squared_sine = Mul (versine, HALF)
    sine = Sqrt (squared_sine)
    narrow_sine = Cast <to = 1> (sine)
    narrow_half = Asin (narrow_sine)
    half = Cast <to = 11> (narrow_half)
    angle = Add (half, half)
    is_null = Equal (directed, NIL)
    angular_spread = Where (is_null, NIL, angle)
"""


def _difference(left: str, right: str, result: str) -> str:
    """Equal infinities differ by 0."""
    return f"""
        {result}_plain = Sub ({left}, {right})
        {result}_is_nil = Equal ({left}, {right})
        {result} = Where ({result}_is_nil, NIL, {result}_plain)
    """


def _entropy(reading: Reading, axis: int) -> str:
    """probs -> entropy."""

    def term(p: str) -> str:
        return f"{p}_positive = Max ({p}, TINY) {p}_log = Log ({p}_positive) {p}_term = Mul ({p}, {p}_log)"

    if reading.is_independent:
        total = f"against = Sub (UNIT, probs) {term('against')} negated = Add (probs_term, against_term)"
    else:
        total = f"negated = ReduceSum (probs_term, V{axis})"
    return f"{term('probs')} {total} entropy = Abs (negated)\n"


def _variance(first: str, second: str, result: str) -> str:
    return f"""
        {result}_square = Mul ({first}, {first})
        {result}_of_mean = Div ({result}_square, count)
        {result}_signed = Sub ({second}, {result}_of_mean)
        {result}_scatter = Max ({result}_signed, NIL)
        {result} = Div ({result}_scatter, freedom)
    """
