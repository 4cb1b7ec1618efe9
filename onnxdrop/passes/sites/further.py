"""The sites that only some families are trained with. They are looked for when they are asked for."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Final

from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.find import Findings, site_before
from onnxdrop.passes.sites.flow import Flow, FlowNode
from onnxdrop.passes.sites.lineage import Stage
from onnxdrop.passes.sites.site import Site


def with_further(findings: Findings, kinds: Collection[str]) -> Findings:
    """With the sites of those kinds that it lacks."""
    present = {site.kind for site in findings.sites}
    wanted = [kind for kind in _FINDERS if kind in kinds and kind not in present]
    added = [site for kind in wanted for site in _FINDERS[kind](findings, kind) if site]
    ordered = sorted((*findings.sites, *added), key=lambda site: findings.flow.varying[site.tensor])
    return replace(findings, sites=tuple(ordered))


def _of_kind(findings: Findings, kind: str) -> list[Site]:
    return [site for site in findings.sites if site.kind == kind]


def _inside_ffn(findings: Findings, kind: str) -> Iterator[Site]:
    origins, layers = findings.lineage.origins, findings.lineage.layers
    last_layers = (origins[site.tensor].layer for site in _of_kind(findings, "ffn"))
    activated = {origins[layers[layer]].layer for layer in last_layers if layer in layers}
    for site in _of_kind(findings, "hidden"):
        if origins[site.tensor].layer in activated:
            yield replace(site, kind=kind)


def _before_hidden_layer(findings: Findings, kind: str) -> Iterator[Site | None]:
    for site in _of_kind(findings, "head"):
        origin = findings.lineage.origins[site.tensor]
        if origin.layer and origin.stage is Stage.DENSE and not origin.merged:
            yield site_before(findings.flow, kind, findings.lineage.layers[origin.layer], (origin.layer,))


def _projected_features(findings: Findings, kind: str) -> Iterator[Site | None]:
    """What a convolution then adds positions to."""
    flow, origins = findings.flow, findings.lineage.origins
    for residual in findings.lineage.residuals.values():
        branch = origins[residual.branch]
        is_positional = branch.stage is Stage.CONV and not branch.past_attention
        if is_positional and residual.fork and origins[residual.fork].stage is Stage.DENSE:
            yield site_before(flow, kind, residual.fork, flow.inner_readers(residual.fork))


def _ends_of_stacks(findings: Findings, kind: str) -> Iterator[Site | None]:
    flow, origins, residuals = findings.flow, findings.lineage.origins, findings.lineage.residuals
    continued = {origins[each.skip].layer for each in residuals.values()}
    for node in residuals:
        if origins[node.output].layer not in continued and (tensor := _normalised(flow, node)):
            site = site_before(flow, kind, tensor, tuple(flow.readers[tensor]))
            yield site and replace(site, is_returned=site.tensor in flow.outputs)


def _normalised(flow: Flow, node: FlowNode) -> str | None:
    """The result of the norm that comes next, whether it is one node or ends in a product with its weights."""
    pending, seen = [node], {node}
    for each in pending:
        weights = [flow.stored(name) for name in each.inputs] if each.op in operators.MULTIPLIES else []
        if each.op.endswith("Normalization") or any(tensor and max(tensor.dims, default=1) > 1 for tensor in weights):
            return each.output
        readers = [one for one in flow.readers[each.output] if one not in seen and one.op not in operators.LAYERS]
        seen.update(readers)
        pending += readers
    return None


def _whole_branches(findings: Findings, kind: str) -> Iterator[Site]:
    for site in _of_kind(findings, "attention-out" if kind == "attention-path" else "ffn"):
        if rank := rank_of(findings.flow, site.tensor):
            yield replace(site, kind=kind, shared_axes=tuple(range(1, rank)))


def rank_of(flow: Flow, tensor: str) -> int | None:
    shape = flow.declared_shape(tensor) or (flow.facts[tensor].shape if tensor in flow.facts else None)
    return None if shape is None else len(shape)


_FINDERS: Final[dict[str, Callable[[Findings, str], Iterator[Site | None]]]] = {
    "ffn-hidden": _inside_ffn,
    "head-in": _before_hidden_layer,
    "feature-projection": _projected_features,
    "stack-out": _ends_of_stacks,
    "attention-path": _whole_branches,
    "ffn-path": _whole_branches,
}
