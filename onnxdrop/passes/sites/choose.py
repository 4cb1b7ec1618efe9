"""From a `--sites` value to the dropout nodes that a model gets."""

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.passes.sites.family import family_of
from onnxdrop.passes.sites.find import Findings, find
from onnxdrop.passes.sites.flow import Flow
from onnxdrop.passes.sites.site import DEFAULT_RATE, KINDS, NAMED, Site
from onnxdrop.passes.sites.spec import AUTO, EXISTING, Spec, checked_rate, parse

# Where two choices fall on the same values, the earlier kind gets the site.
_PRECEDENCE = (NAMED, "head", "ffn", "attention-out", "attention", "embedding", "hidden", "conv")


@dataclass(frozen=True)
class Choice:
    """
    Attributes:
        existing: whether the model's own dropout is switched on.
        existing_rate: its new rate, or None to keep each node's.
        sites: the nodes to insert, in graph order.
    """

    existing: bool
    existing_rate: float | None
    sites: tuple[Site, ...]
    notices: tuple[str, ...]


def choose_sites(model: ModelProto, spec: str | Sequence[str] | None, rate: float | None, has_dropout: bool) -> Choice:
    """Resolve `spec`, where None is "auto". An item's own rate beats `rate`. The model is only read.

    Raises:
        OptionError: `spec` or `rate` is never valid.
        ModelError: an item matches nothing in this model.
    """
    parsed = parse(spec)
    if rate is not None:
        rate = checked_rate(rate, "rate")
    if has_dropout and not parsed.patterns and parsed.last is None and parsed.words.keys() <= {AUTO, EXISTING}:
        return Choice(True, _first(parsed.words.get(EXISTING), parsed.words.get(AUTO), rate), (), ())
    return choose_among(find(Flow(model, parsed.main_only)), parsed, rate, has_dropout)


def choose_among(findings: Findings, spec: Spec, rate: float | None, has_dropout: bool) -> Choice:
    if EXISTING in spec.words and not has_dropout:
        raise ModelError(
            f"sites asks for the model's existing dropout, but it has none: an export in eval mode drops it. "
            f"{_what_there_is(findings, has_dropout)}"
        )
    existing = has_dropout and not spec.words.keys().isdisjoint((AUTO, EXISTING))
    guessed = AUTO in spec.words and not has_dropout
    kinds = {kind: own for kind, own in spec.words.items() if kind in KINDS}
    present = {site.kind for site in findings.sites}
    for kind in kinds:
        if kind not in present:
            hints = "".join(f" Note that {each.notice}" for each in findings.unseen if kind in each.kinds)
            raise ModelError(
                f"the model has no site of the kind {kind!r}.{hints} {_what_there_is(findings, has_dropout)}"
            )
    family = family_of(findings)
    if guessed:
        if not family.kinds and not spec.patterns:
            hints = "".join(f" Note that {each.notice}" for each in findings.unseen)
            raise ModelError(
                f"the model has no dropout, and no layer to put it at.{hints} {_by_name(findings.flow)} "
                "`onnxdrop calibrate --method one-pass` needs no dropout."
            )
        kinds = {kind: _first(kinds.get(kind), spec.words[AUTO]) for kind in (*family.kinds, *kinds)}

    def at(own: float | None) -> float:
        return next(each for each in (own, rate, DEFAULT_RATE) if each is not None)

    sites = [replace(site, rate=at(kinds[site.kind])) for site in findings.sites if site.kind in kinds]
    notices: list[str] = []
    if spec.last is not None:
        sites = _last_blocks(sites, spec, notices)
    for pattern, own in spec.patterns.items():
        sites.extend(replace(site, rate=at(own)) for site in _named(findings, pattern, has_dropout))
    sites = _vacant(findings.flow, _distinct(findings.flow, sites), existing, notices)
    if not sites and not existing:
        raise ModelError("every chosen site already has an onnxdrop node. Choose the sites 'existing' to use them.")
    if guessed:
        notices.insert(
            0,
            f"the model has no dropout, so it gets the usual placement for a {family.name}: {_summary(sites)}. "
            "The rate is not calibrated.",
        )
    notices.extend(each.notice for each in findings.unseen if guessed or not kinds.keys().isdisjoint(each.kinds))
    existing_rate = _first(spec.words.get(EXISTING), spec.words.get(AUTO), rate) if existing else None
    return Choice(existing, existing_rate, tuple(sites), tuple(notices))


def _first(*rates: float | None) -> float | None:
    return next((rate for rate in rates if rate is not None), None)


def _last_blocks(sites: list[Site], spec: Spec, notices: list[str]) -> list[Site]:
    """The heads, and the sites of the last blocks that have any. Embeddings come before every block."""
    assert spec.last is not None
    blocks = sorted({site.block for site in sites if site.block is not None})
    if not blocks:
        if not sites:
            raise ModelError(
                f"last={spec.last} cannot limit the model's existing dropout. Name kinds instead, as in "
                f"ffn,head,last={spec.last}."
            )
        notices.append(f"last={spec.last} has no effect: none of the chosen sites is inside a block.")
        return sites
    if spec.last > len(blocks):
        notices.append(f"last={spec.last} has no effect: the chosen sites are in {len(blocks)} blocks.")
        return sites
    if "embedding" in spec.words:
        notices.append(f"last={spec.last} leaves out the embedding, which comes before every block.")
    first = blocks[-spec.last]
    return [site for site in sites if site.kind == "head" or (site.block is not None and site.block >= first)]


def _named(findings: Findings, pattern: str, has_dropout: bool) -> list[Site]:
    flow = findings.flow
    names = [*flow.inputs, *flow.producer, *(each.name for each in flow.model.graph.initializer)]
    glob = re.compile(fnmatch.translate(pattern))
    matches = [pattern] if pattern in names else [name for name in names if glob.match(name)]
    if not matches:
        close = difflib.get_close_matches(pattern, [AUTO, EXISTING, *KINDS, *_usable(flow, names)], n=3)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ModelError(
            f"sites has {pattern!r}, which is no kind of site and matches no tensor.{hint} "
            f"{_what_there_is(findings, has_dropout)}"
        )
    usable = _usable(flow, matches)
    if not usable:
        name = matches[0]
        if name not in flow.varying:
            reason = "does not depend on the values of the model's inputs"
        else:
            reason = "is read by no node" if flow.holds_floats(name) else "does not hold floats"
        raise ModelError(
            f"sites has {pattern!r}, but the tensor {name!r} {reason}. {_what_there_is(findings, has_dropout)}"
        )
    return [
        Site(name, tuple(node.output for node in flow.inner_readers(name) or flow.readers[name]), NAMED)
        for name in usable
    ]


def _usable(flow: Flow, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in flow.varying and flow.holds_floats(name) and flow.readers[name]]


def _distinct(flow: Flow, sites: list[Site]) -> list[Site]:
    """No value passes two of the new nodes in a row: the last hidden layer's output is also the head's input."""
    taken: set[tuple[str, str]] = set()
    claimed: dict[str, str] = {}
    kept = []
    # Of two patterns that match one tensor, the later one sets its rate.
    for site in (each for kind in _PRECEDENCE for each in reversed(sites) if each.kind == kind):
        *_, source = flow.upstream(site.tensor)
        if site.kind != NAMED and claimed.get(source, site.tensor) != site.tensor:
            continue
        consumers = tuple(name for name in site.consumers if (site.tensor, name) not in taken)
        if consumers:
            claimed.setdefault(source, site.tensor)
            taken.update((site.tensor, name) for name in consumers)
            kept.append(replace(site, consumers=consumers))
    return sorted(kept, key=lambda site: (flow.varying[site.tensor], site.tensor, site.consumers))


def _vacant(flow: Flow, sites: list[Site], existing: bool, notices: list[str]) -> list[Site]:
    """The sites that have no working dropout yet."""

    def occupied(site: Site) -> bool:
        makers = (flow.producer.get(name) for name in flow.upstream(site.tensor))
        return any(n and n.op == schema.DROPOUT and (existing or n.proto.domain == schema.DOMAIN) for n in makers)

    vacant = [site for site in sites if site.kind == NAMED or not occupied(site)]
    if len(vacant) < len(sites):
        notices.append(f"the model's own dropout already serves {len(sites) - len(vacant)} of the chosen sites.")
    return vacant


def _summary(sites: list[Site]) -> str:
    counts = Counter((site.kind, site.rate) for site in sites)
    return ", ".join(f"{kind}={rate:g} ({count} site{'s' * (count > 1)})" for (kind, rate), count in counts.items())


def _what_there_is(findings: Findings, has_dropout: bool) -> str:
    counts = Counter(site.kind for site in findings.sites)
    choices = [EXISTING] * has_dropout + [f"{kind} ({counts[kind]})" for kind in KINDS if kind in counts]
    if not choices:
        return f"It has no site of any kind. {_by_name(findings.flow)}"
    return f"It has: {', '.join(choices)}. `onnxdrop inspect` lists their tensors."


def _by_name(flow: Flow) -> str:
    names = _usable(flow, flow.varying)
    if not names:
        return "No node reads a float tensor that depends on its inputs."
    return f"Choose sites by a tensor's name, such as {' or '.join(map(repr, names[-3:]))}."
