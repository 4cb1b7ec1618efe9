"""Matching the dropout that a config states with the sites of a graph."""

from collections import Counter
from dataclasses import dataclass

from onnxdrop.passes.sites import config, operators
from onnxdrop.passes.sites.config import Training
from onnxdrop.passes.sites.find import Findings, ends_ffn, find
from onnxdrop.passes.sites.flow import Flow
from onnxdrop.passes.sites.further import rank_of, with_further
from onnxdrop.passes.sites.site import Site


class MisfitError(Exception):
    """The config's dropout has no sure sites in this graph. The text says why."""


@dataclass(frozen=True)
class Trained:
    """`findings` holds the sites of each kind in `rates`, which is empty for a model that had no dropout."""

    findings: Findings
    rates: dict[str, float]
    even_paths: bool
    notices: tuple[str, ...]


def trained_sites(findings: Findings, training: Training) -> Trained:
    """Raises MisfitError."""
    if training.unplaced:
        raise MisfitError(
            f"its config states {' and '.join(training.unplaced[:3])}, but where {training.family!r} applies "
            f"{'them' if training.unplaced[1:] else 'it'} is not known"
        )
    notices = []
    if training.rates:
        wanted = _attentions_stated(findings, training)
        if training.decoder and len(findings.lineage.attentions) < wanted:
            findings = find(Flow(findings.flow.model, findings.flow.main_only, fixed_queries=True))
            if len(findings.lineage.attentions) < wanted:
                notices.append(
                    "the decoder starts from constants, so its first block lacks some of the dropout that it was "
                    "trained with. Export the model with an open batch size."
                )
    rates = {**training.rates, **_head_rates(findings, training)}
    findings = with_further(findings, rates)
    counts = Counter(site.kind for site in findings.sites)
    hidden = {kind for each in findings.unseen for kind in each.kinds if len(each.kinds) == 1}
    for kind, count in _counts_wanted(findings, rates, is_whole=not notices).items():
        if counts[kind] < count and kind not in hidden:
            raise MisfitError(
                f"its config, for {training.family!r}, puts dropout at {count} of the kind {kind!r}, but the graph has "
                f"{counts[kind]}"
            )
    notices += [
        each.notice for each in findings.unseen if any(kind in rates and not counts[kind] for kind in each.kinds)
    ]
    return Trained(
        findings, {kind: rate for kind, rate in rates.items() if counts[kind]}, training.even_paths, tuple(notices)
    )


def _blocks(findings: Findings) -> int:
    return sum(site.kind == "ffn" and ends_ffn(findings.lineage, site.tensor) for site in findings.sites)


def _attentions_stated(findings: Findings, training: Training) -> int:
    """Those of the part that the graph holds: the encoder, the decoder, both, or a decoder with and without a cache."""
    blocks, encoder, decoder = _blocks(findings), training.encoder, training.decoder
    parts = {2 * decoder: 4 * decoder, encoder + decoder: encoder + 2 * decoder, decoder: 2 * decoder, encoder: encoder}
    if not blocks or (encoder and blocks not in parts):
        stated = f"{encoder}{f' and {decoder}' * bool(decoder)}" if encoder else "some"
        raise MisfitError(f"its config, for {training.family!r}, states {stated} blocks, but the graph has {blocks}")
    return parts.get(blocks, blocks)


def _counts_wanted(findings: Findings, rates: dict[str, float], *, is_whole: bool) -> dict[str, int]:
    blocks, attentions = _blocks(findings), len(findings.lineage.attentions)
    attentions = max(attentions - (not is_whole), blocks)
    wanted = dict.fromkeys(("ffn", "ffn-hidden", "ffn-path"), blocks)
    wanted |= dict.fromkeys(("attention", "attention-out", "attention-path"), attentions)
    return {kind: wanted.get(kind, 1) for kind in rates}


def _head_rates(findings: Findings, training: Training) -> dict[str, float]:
    """An export may leave out its checkpoint's head. The last layer is then a pooler, which is square, or none."""
    for site in (each for each in findings.sites if each.kind == "head"):
        sizes = _weights_shape(findings.flow, site)
        if training.is_task_stated:
            if len(sizes) < 2 or sizes[0] != sizes[1] or sizes[0] == training.labels:
                return dict(next(iter(training.heads.values()), {}))
        elif training.labels in sizes or config.SPEECH in training.heads:
            return dict(next((training.heads[t] for t in _tasks_like(findings.flow, site) if t in training.heads), {}))
    return {}


def _tasks_like(flow: Flow, head: Site) -> tuple[str, ...]:
    """For a config that names no task."""
    rank = rank_of(flow, head.tensor)
    if rank == 3:
        return (config.SPANS,) if "start_logits" in flow.outputs else (config.TOKENS, config.SPEECH)
    return (config.PIXELS,) if rank == 4 else (config.SEQUENCES, config.IMAGES)


def _weights_shape(flow: Flow, head: Site) -> tuple[int, ...]:
    node = flow.producer[head.consumers[0]]
    while node.op not in operators.LAYERS and flow.readers[node.output]:
        node = flow.readers[node.output][0]
    return next((tuple(each.dims) for name in node.inputs if (each := flow.stored(name)) and len(each.dims) > 1), ())
