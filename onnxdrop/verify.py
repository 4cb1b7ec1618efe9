"""Running a model before and after `strip`, and comparing every output.

Both run with no optimisation, and with the same seed in each random node, so the outputs must be identical. Under
`force` the original runs with its dropout switched off.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxdrop import schema
from onnxdrop.errors import ModelError, OnnxdropError
from onnxdrop.graph.edits import Builder
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.protos import OWN_DOMAINS, node_protos
from onnxdrop.graph.trace import RANDOM_OPS
from onnxdrop.model_io import Model
from onnxdrop.passes import batch_norm, removal, wiring
from onnxdrop.passes.find import Analysis
from onnxdrop.passes.found import CHAIN, FUSED, OWN, STANDARD
from onnxdrop.runtime.made_up import OPEN_SIZES, defaults, made_up_feeds
from onnxdrop.runtime.unoptimised import first_line, unoptimised_session
from onnxdrop.signature import InputSpec

Feeds = dict[str, Any]

# A runtime computes half-precision nodes in float32, and rounds at other places once a node is gone.
_HALF_TOLERANCE: Final = 1e-2


@dataclass(frozen=True)
class Verification:
    """A comparison that found no difference above `tolerance`, which is relative to an output's largest value."""

    runtime: str
    runs: int
    outputs: int
    tolerance: float


def input_specs(model: Model) -> list[InputSpec]:
    """The tensor inputs that a user's files can fill."""
    optional = defaults(model.proto)
    specs = []
    for info in model.proto.graph.input:
        if info.type.tensor_type.elem_type and info.name not in wiring.INPUTS.values():
            shape = declared_shape(info)
            row_axis = 0 if shape and not isinstance(shape[0], int) else None
            dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            specs.append(InputSpec(info.name, dtype, shape, row_axis, optional=info.name in optional))
    return specs


def verify(
    before: Model, after: Model, *, force: bool = False, inputs: Mapping[str, Any] | None = None
) -> Verification:
    """Raises ModelError if an output differs, or if the models cannot be run. Inputs that are not given are made up."""
    before, after = before.copy(), after.copy()
    analysis = Analysis(before)
    found = analysis.dropouts()
    halves = any(analysis.types.element(each.x) in (TensorProto.FLOAT16, TensorProto.BFLOAT16) for each in found)
    # onnxruntime gives these opsets' masks as all dropped, where the standard says all kept.
    old_masks = any(each.mask is not None and each.node.scope.opset < 12 for each in found)
    if force:
        _switch_off(analysis)
    for model in (before, after):
        _seed(model.proto)

    failures = []
    for runtime, start in _RUNTIMES[old_masks:]:
        try:
            cases = _expected(start(before), before.proto, inputs or {})
        except OnnxdropError:
            raise
        except Exception as error:  # The runtimes' errors have no base class of their own.
            failures.append(f"{runtime} says: {first_line(error)}")
            continue
        tolerance = _HALF_TOLERANCE if halves else 0.0
        _compare(start, after, cases, tolerance)
        return Verification(runtime, len(cases), len(before.proto.graph.output), tolerance)
    way_out = "Leave out --verify" if inputs else "Give real inputs with --input, or leave out --verify"
    raise ModelError(
        "\n".join(["cannot verify: the original model gives nothing to compare.", *failures, f"{way_out}."])
    )


Runner = Callable[[Feeds], Sequence[Any]]


def _on_onnxruntime(model: Model) -> Runner:
    custom = any(node.domain in OWN_DOMAINS for node in node_protos(model.proto))
    session = unoptimised_session(*model.for_runtime(), custom=custom)
    return lambda feeds: session.run(None, feeds)


def _on_reference(model: Model) -> Runner:
    from onnx.reference import ReferenceEvaluator

    from onnxdrop.reference.evaluator import OPERATORS

    if model.external_tensors(model.proto):
        raise NotImplementedError("it is not used on models with external data")
    evaluator = ReferenceEvaluator(model.to_proto(), new_ops=OPERATORS)
    return lambda feeds: list(evaluator.run(None, feeds))


_RUNTIMES: Final = (("onnxruntime", _on_onnxruntime), ("onnx.reference", _on_reference))


def _switch_off(analysis: Analysis) -> None:
    """Turn each dropout's own switch. A chain has none, and BatchNormalization's changes its outputs."""
    view, found = analysis.view, analysis.dropouts()
    for each in found:
        node = each.node
        index = {STANDARD: 2, OWN: 3}.get(each.info.form)
        if index is not None and node.input(index) is not None:
            node.set_input(index, Builder(view, node.scope, "off", node).constant(np.array(False)))
        elif each.info.form == STANDARD and node.scope.opset < 7:
            node.set_attribute("is_test", 1)
    removal.remove(analysis, [each for each in found if each.info.form in (CHAIN, FUSED)])
    for node in batch_norm.in_training_mode(view, analysis.constants):
        batch_norm.freeze(view, node)
    view.write_back()


def _seed(model: ModelProto) -> None:
    for node in node_protos(model):
        standard = node.domain in schema.STANDARD_DOMAINS
        whole = node.op_type == schema.DROPOUT and len(node.input) > 2 if standard else node.op_type == schema.SEED
        if (
            node.output
            and node.domain in (*schema.STANDARD_DOMAINS, schema.DOMAIN)
            and (whole or node.op_type in RANDOM_OPS)
        ):
            seed = zlib.crc32(repr(node.output[0]).encode()) % 2**20
            attribute = next((each for each in node.attribute if each.name == "seed"), None) or node.attribute.add()
            attribute.CopyFrom(helper.make_attribute("seed", seed if whole else float(seed)))


def _expected(run: Runner, model: ModelProto, given: Mapping[str, Any]) -> list[tuple[Feeds, Sequence[Any]]]:
    """The original's outputs with its boolean inputs true, and with them false. Raises if neither runs."""
    needed = {info.name for info in model.graph.input} - {*given, *defaults(model)}
    if schema.RATIO in needed:
        given = {**given, schema.RATIO: np.array([*wiring.stored_rates(model).values()], np.float32)}
    errors: list[Exception] = []
    for size in OPEN_SIZES if needed else (0,):
        cases = []
        for flag in (True, False) if needed else (True,):
            feeds = made_up_feeds(model, size, flag, given)
            try:
                with np.errstate(all="ignore"):
                    cases.append((feeds, _comparable(run(feeds))))
            except Exception as error:
                errors.append(error)
        if cases:
            return cases
    raise errors[0]


def _comparable(outputs: Sequence[Any]) -> Sequence[Any]:
    """NaN in every output would agree with almost any model."""
    arrays = [each for each in outputs if isinstance(each, np.ndarray) and each.dtype.kind == "f" and each.size]
    if len(arrays) == len(outputs) and all(np.isnan(each).all() for each in arrays):
        raise ValueError("the outputs hold nothing but NaN")
    return outputs


def _compare(
    start: Callable[[Model], Runner], after: Model, cases: list[tuple[Feeds, Sequence[Any]]], tolerance: float
) -> None:
    names = {info.name for info in after.proto.graph.input}
    try:
        run = start(after)
        with np.errstate(all="ignore"):
            results = [run({name: value for name, value in feeds.items() if name in names}) for feeds, _ in cases]
    except Exception as error:
        raise _failure(f"the stripped model does not run ({first_line(error)})") from error
    for (_, expected), result in zip(cases, results, strict=True):
        for info, old, new in zip(after.proto.graph.output, expected, result, strict=True):
            if difference := _difference(old, new, tolerance):
                raise _failure(f"the output {info.name!r} {difference}")


def _difference(old: Any, new: Any, tolerance: float) -> str:
    """Empty if there is none."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        old, new = list(old.values()), [new[key] for key in old]
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return f"has {len(new)} elements, not {len(old)}"
        return next(filter(None, (_difference(*pair, tolerance) for pair in zip(old, new, strict=True))), "")
    old, new = np.asarray(old), np.asarray(new)
    if old.shape != new.shape:
        return f"has the shape {list(new.shape)}, not {list(old.shape)}"
    if old.dtype.kind not in "fV":
        return "" if np.array_equal(old, new) else "differs"
    old, new = old.astype(np.float64), new.astype(np.float64)
    largest = np.abs(old[np.isfinite(old)]).max(initial=0)
    wrong = ~np.isclose(old, new, rtol=0, atol=tolerance * largest, equal_nan=True)
    return f"differs by up to {np.abs(old[wrong] - new[wrong]).max():.3g}" if wrong.any() else ""


def _failure(what: str) -> ModelError:
    return ModelError(f"verification failed: {what}. Nothing was written; go on using the original model.")
