"""What sort of net a model is, and where that sort is usually trained with dropout."""

from dataclasses import dataclass

from onnxdrop.graph.detectors import NMS
from onnxdrop.passes.sites import operators
from onnxdrop.passes.sites.find import Findings
from onnxdrop.passes.sites.lineage import Residual, Stage
from onnxdrop.passes.sites.site import KINDS

_BLOCKS = ("embedding", "attention", "attention-out", "ffn")


@dataclass(frozen=True)
class Family:
    name: str
    kinds: tuple[str, ...]


def family_of(findings: Findings) -> Family:
    """Its `kinds` are those of the usual placement that the model has; failing that, all that it has."""
    usual = _usual(findings)
    present = {site.kind for site in findings.sites}
    kinds = [kind for kind in usual.kinds if kind in present] or [kind for kind in KINDS if kind in present]
    return Family(usual.name, tuple(kinds))


def _usual(findings: Findings) -> Family:
    flow, lineage = findings.flow, findings.lineage
    stages = {lineage.origins[node.output].stage for node in lineage.layers}
    if any(lineage.origins[each.branch].attended for each in lineage.residuals.values()):
        # BERT's kin are tuned with dropout before the classifier; GPT-2's and ViT's have none there.
        if any(_skips_norm(findings, each) for each in lineage.residuals.values() if _is_dense(findings, each)):
            return Family("pre-norm transformer", _BLOCKS)
        return Family("post-norm transformer", (*_BLOCKS, "head"))
    if Stage.RECURRENT in stages:
        return Family("recurrent net", ("embedding", "hidden", "head"))
    if Stage.CONV in stages:
        heads = [flow.producer[name] for site in findings.sites if site.kind == "head" for name in site.consumers]
        if _detects(findings, len(heads)):
            # Its many layers were trained without dropout, and each would add noise of its own to the boxes.
            return Family("convolutional detector", ("hidden", "head"))
        flat = all(_is_flat(flow.declared_shape(name) or ()) for name in flow.outputs)
        if heads and (flat or any(node.op in operators.PRODUCTS for node in heads)):
            return Family("convolutional net with a pooled head", ("hidden", "head"))
        return Family("fully convolutional net", ("conv", "head"))
    return Family("dense net" if stages else "model without layers", ("hidden", "head"))


def _detects(findings: Findings, heads: int) -> bool:
    """It suppresses boxes, returns some, or lists the candidates of several feature maps of an image."""
    flow = findings.flow
    lists = [name for name in flow.outputs if len(flow.declared_shape(name) or ()) == 3]
    if any(node.op == NMS for node in flow.nodes) or any("box" in name.lower() for name in lists):
        return True
    return heads > 1 and bool(lists) and any(len(flow.declared_shape(name) or ()) == 4 for name in flow.inputs)


def _is_dense(findings: Findings, residual: Residual) -> bool:
    return findings.lineage.origins[residual.branch].stage is not Stage.CONV


def _is_flat(shape: tuple[int | str | None, ...]) -> bool:
    """One vector a row, perhaps as a feature map of one pixel."""
    return len(shape) in (1, 2) or (len(shape) == 4 and shape[1:].count(1) >= 2)


def _skips_norm(findings: Findings, residual: Residual) -> bool:
    """Whether one residual sum is carried to the next as it is."""
    source = residual.fork or residual.skip
    while (earlier := findings.flow.producer.get(source)) and findings.flow.carries(earlier):
        source = earlier.inputs[0]
    if earlier is None or earlier not in findings.lineage.residuals:
        return False
    return earlier.op not in operators.FUSED_BIAS or source != earlier.output
