"""Results as a flat table, with the same columns for every row, whatever the shape of the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from onnxdrop.cells import objects
from onnxdrop.graph.facts import declared_shape
from onnxdrop.predict.block import Block, column
from onnxdrop.predict.fields import Answer
from onnxdrop.signature import Array, InputSpec, Pattern

# An output with more values than this is summarised rather than spelled out.
_NARROW = 32
_ON_A_TERMINAL = 4
_RUNNERS_UP = 4
_MEASURES = ("confidence", "entropy", "mutual_information", "angular_spread")
_VALUES = ("mean", "std", "predictive_std", "lower", "upper")


class Summary:
    """Flattens blocks.

    Attributes:
        wide: the outputs whose values did not fit, so far.
        varying: those whose size may differ from row to row.
    """

    def __init__(self, wanted: Sequence[str] = ()) -> None:
        """`wanted` holds the fields that the user named, of which a table otherwise leaves some out."""
        self._asked = [name for name in ("variance", "probs_stderr") if any(each.endswith(name) for each in wanted)]
        self.wide: set[str] = set()
        self.varying: set[str] = set()

    def columns(self, block: Block, for_terminal: bool = False) -> dict[str, Array]:
        """A vector for each column. `for_terminal` keeps what fits a terminal."""
        flat = block.keys()
        for output in block.answers:
            flat |= {
                column(output, name): values for name, values in self._flatten(output, block, for_terminal).items()
            }
        return flat

    def _flatten(self, output: str, block: Block, for_terminal: bool) -> dict[str, Array]:
        answer, fields, rows = block.answers[output], block.fields(output), len(block)
        if answer.task.listing:
            return fields
        names = answer.task.class_names
        like = np.broadcast_to(False, (rows, *answer.shape))
        fixed, width = output not in self.varying or like.ndim == 1, like.size // rows
        if _is_one_place(answer, like, fixed):
            like = like.reshape(rows, -1) if width > 1 else like.ravel()
            fields = {name: v.reshape(rows, -1) if v.size > rows else v.ravel() for name, v in fields.items()}
            answer, fixed = answer._replace(class_axis=answer.class_axis and 1), True
        narrow = fixed and width <= (_ON_A_TERMINAL if for_terminal else _NARROW)
        # The tokens lie on the first axis that holds neither rows nor classes.
        axis, token_mask = 1 + (answer.class_axis == 1), block.token_mask
        pooled = like.ndim == 2 and fixed and width <= _NARROW
        token_mask = (
            None if token_mask is None or pooled or like.shape[axis:][:1] != token_mask.shape[1:] else token_mask
        )
        flat = _prediction(answer, fields, token_mask)

        def spell_out(field: str) -> None:
            values = fields[field].reshape(rows, -1)
            suffixes = _suffixes(fields[field].shape[1:], names)
            flat.update({field + suffix: values[:, at] for at, suffix in enumerate(suffixes)})

        def reduce(field: str) -> None:
            values = fields[field].reshape(rows, -1)
            if fields[field].ndim == 1 or (fixed and values.shape[1] == 1):
                flat[field] = values[:, 0]
                return
            counted = np.ones((rows, 1), bool)
            if token_mask is not None:
                at = axis if fields[field].ndim == like.ndim else 1
                spread = np.expand_dims(token_mask, [each for each in range(1, fields[field].ndim) if each != at])
                counted = np.broadcast_to(spread, fields[field].shape).reshape(rows, -1)
            sizes = counted.sum(axis=1) * (values.shape[1] if token_mask is None else 1)
            flat[f"mean_{field}"] = values.sum(axis=1, dtype=np.float64, where=counted) / np.where(sizes, sizes, np.nan)
            if field not in ("confidence", "set_size", "abstain"):
                flat[f"max_{field}"] = np.where(sizes, values.max(axis=1, where=counted, initial=-np.inf), np.nan)

        for field in filter(fields.__contains__, _MEASURES):
            reduce(field)
        if not answer.task.is_classifier:
            for field in filter(fields.__contains__, _VALUES if narrow else ()):
                spell_out(field)
            for field in filter(fields.__contains__, ("std", "predictive_std")):
                reduce(field)
        if "prediction_set" in fields and fields["prediction_set"].ndim > 2:
            fields |= {"set_size": fields["prediction_set"].sum(-1)}
            reduce("set_size")
        elif "prediction_set" in fields:
            flat["prediction_set"] = _members(fields["prediction_set"], names)
        if "abstain" in fields and fields["abstain"].ndim > 1:
            reduce("abstain")
        flat |= {
            name: fields[name] for name in ("abstain", "novelty", "novel") if name in fields and fields[name].ndim == 1
        }
        flat |= {name: fields[name] for name in ["samples_used"] if name in fields}
        if for_terminal:
            return flat
        if narrow:
            per_class = ("entropy", "mutual_information") if not answer.task.exclusive else ()
            for field in filter(fields.__contains__, ("probs", *per_class, "mean", "std", "stderr", *self._asked)):
                spell_out(field)
        else:
            self.wide.add(output)
            if "probs" in fields and fields["probs"].ndim == 2 and answer.class_axis == 1:
                flat |= _runners_up(fields["probs"], names)
        return flat


def varying_outputs(model: onnx.ModelProto, inputs: Sequence[InputSpec], axes: Mapping[str, int | None]) -> set[str]:
    """The outputs whose size may differ from row to row, since an input's may and theirs is not declared."""

    def is_fixed(name: str, shape: Pattern | None) -> bool:
        return shape is not None and all(isinstance(n, int) or axis == axes.get(name) for axis, n in enumerate(shape))

    if all(is_fixed(spec.name, spec.shape) for spec in inputs):
        return set()
    return set(axes) - {value.name for value in model.graph.output if is_fixed(value.name, declared_shape(value))}


def _is_one_place(answer: Answer, mean: Array, fixed: bool) -> bool:
    """Whether a classifier's output has idle axes, as in [rows, classes, 1, 1]. One token or pixel may be by chance."""
    classes = 1 if answer.class_axis is None else mean.shape[answer.class_axis]
    is_always_so = fixed or (mean.ndim > 3 and not answer.task.labelled_by)
    return answer.task.is_classifier and mean.ndim > 2 and mean[0].size == classes and is_always_so


def _prediction(answer: Answer, fields: Mapping[str, Array], token_mask: Array | None) -> dict[str, Array]:
    prediction, names = fields.get("prediction", fields.get("label")), answer.task.class_names
    if prediction is None or prediction.ndim > 2:
        return {}
    if not answer.task.exclusive:
        chosen = prediction.reshape(len(prediction), -1)
        return {"prediction": _members(chosen, None)} | ({"label": _members(chosen, names)} if names else {})
    decided: dict[str, Array] = {name: fields[name] for name in ("prediction", "label") if name in fields}
    if prediction.ndim == 1:
        return decided
    token_mask = np.ones(prediction.shape, bool) if token_mask is None else token_mask
    return {
        name: objects([" ".join(map(str, row[kept].tolist())) for row, kept in zip(values, token_mask, strict=True)])
        for name, values in decided.items()
    }


def _members(chosen: Array, names: Sequence[str] | None) -> Array:
    spelled = np.array(names or list(map(str, range(chosen.shape[1]))), object)
    return objects(["|".join(spelled[row]) for row in chosen])


def _suffixes(shape: tuple[int, ...], names: Sequence[str] | None) -> list[str]:
    if all(size == 1 for size in shape):
        return [""]
    if names and shape == (len(names),) and len(set(names)) == len(names):
        return [f".{name}" for name in names]
    return ["".join(f".{at}" for at in index) for index in np.ndindex(shape)]


def _runners_up(probs: Array, names: Sequence[str] | None) -> dict[str, Array]:
    """The classes after the best. Where there are too few, the class is -1."""
    padded = np.pad(probs, ((0, 0), (0, max(0, 1 + _RUNNERS_UP - probs.shape[1]))), constant_values=np.nan)
    order = np.argsort(-padded, axis=1, kind="stable")
    flat = {}
    for rank in range(1, 1 + _RUNNERS_UP):
        chances = padded[np.arange(len(padded)), order[:, rank]]
        classes = np.where(np.isnan(chances), -1, order[:, rank])
        flat[f"top{rank + 1}"] = np.array([*names, ""], object)[classes] if names else classes
        flat[f"top{rank + 1}_prob"] = chances
    return flat
