"""Turning a model's dropout into the custom operator, and inserting it where a model has none.

A standard Dropout of any opset, dead or live, and a chain of random operators each become one custom node with the same
output. Custom nodes that are already there get new keys. The model keeps its inputs and outputs, unless `inputs` asks
for more. A model in which no dropout would reach an output is refused.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from onnxdrop import model_io, schema
from onnxdrop.card import training_config
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.reach import reaching
from onnxdrop.passes import batch_norm, removal, wiring
from onnxdrop.passes.conversion import Conversion, EnabledSite
from onnxdrop.passes.find import Analysis, can_drop
from onnxdrop.passes.found import DEAD, Found
from onnxdrop.passes.portable import check_inline, make_portable, remove_portable
from onnxdrop.passes.result import Result, TriedResult
from onnxdrop.passes.sites import Basis, choose_sites
from onnxdrop.passes.sites.site import Site
from onnxdrop.passes.surgeon import takes_graphs

MODES: Final = ("mc", "train")


@dataclass(frozen=True)
class EnableReport:
    """What `enable` did.

    Attributes:
        sites: in the order of the entries of `onnxdrop.ratio`.
        inputs: the names of the graph inputs that were added.
        frozen: the number of BatchNormalization nodes that were taken out of training mode.
        basis: where the choice of sites came from.
    """

    mode: str
    sites: tuple[EnabledSite, ...]
    inputs: tuple[str, ...]
    frozen: int
    notices: tuple[str, ...]
    basis: Basis


@dataclass(frozen=True)
class Wanted:
    """The arguments of `enable`. With `keep_clipped`, a site stays even if a quantiser clips what it keeps."""

    mode: str = "mc"
    sites: str | Sequence[str] | None = None
    rate: float | None = None
    variant: str | None = None
    inputs: tuple[str, ...] = ()
    portable: bool = False
    inline: bool = False
    keep_clipped: bool = False


@takes_graphs
def enable(
    model: model_io.Source,
    mode: str = "mc",
    *,
    sites: str | Sequence[str] | None = None,
    rate: float | None = None,
    variant: str | None = None,
    inputs: Collection[str] = (),
    portable: bool = False,
    inline: bool = False,
) -> Result[EnableReport]:
    """Switch dropout on in a model, given as a path or a ModelProto, which is left as it is.

    For a graphsurgeon Graph, the result is a new Graph that holds the `report`.

    Args:
        mode: "mc" keeps dropout on and freezes BatchNormalization. "train" leaves BatchNormalization as it is, and a
            dropout that the model's caller could switch stays on that switch.
        sites: where dropout goes. By default the model's own, or else those of its config, or else the usual ones.
        rate: the share of elements to drop. By default each node keeps its own. A model that was trained without
            dropout needs one.
        variant: "inverted", "classic" or "alpha". By default each node keeps its own.
        inputs: any of "keys", "ratio" and "active". Each becomes a graph input, named `onnxdrop.keys` and so on.
        portable: also define the operators in standard ONNX, so that the model runs without the library.
        inline: with `portable`, write standard operators alone, for a runtime that has no functions.
    """
    inputs = [inputs] if isinstance(inputs, str) else list(inputs)
    check_inline(portable, inline)
    _check_choice("mode", mode, MODES)
    if variant is not None:
        _check_choice("variant", variant, schema.VARIANTS)
    for name in inputs:
        _check_choice("each of inputs", name, tuple(wiring.INPUTS))

    result = switch_on(model_io.load(model), Wanted(mode, sites, rate, variant, tuple(inputs), portable, inline))
    result.report.basis.check_rate(rate)
    return result


def switch_on(
    model: model_io.Model, wanted: Wanted, left_out: Mapping[int | Site, str] | None = None
) -> Result[EnableReport]:
    """`enable`, for checked arguments.

    Whether a quantiser clips a site shows only once the site is in place. The work then starts again, with the
    quantiser's name in `left_out`, under the site or under the position of the model's own dropout.
    """
    mode, sites, rate, inputs, left_out = wanted.mode, wanted.sites, wanted.rate, wanted.inputs, left_out or {}
    edited = model.copy()
    proto = edited.proto
    analysis = Analysis(edited)
    view = analysis.view
    found = [each for each in analysis.dropouts() if each.node.scope not in view.training]
    idle = bool(found) and rate is None and not can_drop(found)
    has_dropout = bool(found) and not (idle and sites in (None, "auto", "usual"))
    choice = choose_sites(proto, sites, rate, has_dropout, training_config(model))
    notices = list(choice.notices)
    norms = [node for node in batch_norm.in_training_mode(view, analysis.constants) if node.scope not in view.training]
    if proto.ir_version < 3:
        # Earlier versions cannot import a domain.
        proto.ir_version = 3
        proto.opset_import.add(domain="", version=1)

    existing = [each for at, each in enumerate(found) if choice.existing and at not in left_out]
    inserted = [site for site in choice.sites if site not in left_out]
    if left_out:
        clipping = f"the quantiser {next(iter(left_out.values()))!r} would clip what dropout keeps"
        if not existing and not inserted:
            raise ModelError(
                f"{clipping}, which lowers the means, and no other site is chosen. Choose other --sites; "
                "`onnxdrop inspect` lists them."
            )
        notices.append(f"left out {len(left_out)} of the sites: {clipping} there.")
    conversion = Conversion(analysis, inputs, wanted.variant, keeps_switches=mode == "train")
    conversion.plan(existing, choice.existing_rate, inserted)
    removal.remove(analysis, [each for at, each in enumerate(found) if not choice.existing or at in left_out])
    if not choice.existing:
        notices += _switched_off(found)
    elif idle and choice.existing_rate is None:
        notices.append("the model's own dropout has a ratio of 0, so it drops nothing. Give --rate.")
    enabled, outputs = conversion.apply()
    if conversion.clipped and not wanted.keep_clipped:
        clipped = {each if isinstance(each, Site) else found.index(each): q for each, q in conversion.clipped.items()}
        return switch_on(model, wanted, {**left_out, **clipped})
    if reaching(view).isdisjoint(outputs):
        raise ModelError(
            f"no dropout reaches an output, so every run would give the same result: nothing that the model returns "
            f"depends on the values of {', '.join(repr(site.name) for site in enabled[:3])}"
            f"{' and the others' if len(enabled) > 3 else ''}. "
            "Choose other --sites, such as head; `onnxdrop inspect` lists them."
        )
    if mode == "mc" and norms:
        for node in norms:
            batch_norm.freeze(view, node)
        notices.append(batch_norm.frozen_notice(len(norms)))
    elif norms and "active" in inputs:
        notices.append(f"{len(norms)} BatchNormalization stay in training mode, whatever {schema.ACTIVE} says.")
    if mode == "train" and "active" not in inputs and conversion.always_on:
        notices.append("dropout is on in every run. To switch between training and eval, add --inputs active.")
    view.write_back()

    if wanted.portable or any(function.domain == schema.DOMAIN for function in proto.functions):
        remove_portable(proto)
        notices += make_portable(proto, wanted.inline)
    added = tuple(name for key, name in wiring.INPUTS.items() if key in inputs)
    frozen = len(norms) if mode == "mc" else 0
    return TriedResult(edited, EnableReport(mode, enabled, added, frozen, tuple(notices), choice.basis))


def _check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"{what} must be one of {', '.join(choices)}, but is {value!r}.")


def _switched_off(found: list[Found]) -> list[str]:
    count = sum(each.info.state != DEAD for each in found)
    if not count:
        return []
    return [f"removed {count} of the model's own live dropouts, which --sites leaves out. Add `existing` to keep them."]
