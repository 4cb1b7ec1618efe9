"""From a `--sites` value to the dropout nodes that a model gets."""

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from onnxdrop import schema
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.detectors import YOLO
from onnxdrop.passes.sites.config import Config, training_of
from onnxdrop.passes.sites.family import family_of
from onnxdrop.passes.sites.find import Findings, find
from onnxdrop.passes.sites.flow import Flow
from onnxdrop.passes.sites.further import with_further
from onnxdrop.passes.sites.site import DEFAULT_RATE, KINDS, NAMED, PATHS, Site
from onnxdrop.passes.sites.spec import AUTO, EXISTING, TRAINED, USUAL, WORDS, Spec, checked_rate, parse
from onnxdrop.passes.sites.trained import MisfitError, Trained, trained_sites

# Where two choices fall on the same values, the earlier kind gets the site.
_PRECEDENCE = (NAMED, "head", "ffn", "attention-out", "attention", "embedding", "ffn-hidden", "hidden", "conv")
# Training applies these on top of any other.
_STACKING = ("head-in", "feature-projection", "stack-out", *PATHS)
_BEFORE_BLOCKS = ("embedding", "feature-projection")


@dataclass(frozen=True)
class Basis:
    """What a choice of sites rests on.

    Attributes:
        spec: a value for `--sites` that chooses the same at the same `--rate`, with no config and in any release.
        is_usual: the sites are the usual ones for the model's family.
        is_trained: they are those of its config.
        had_no_dropout: its config says that it was trained without, and some new site has no rate of its own.
        bears_usual_rate: it is a YOLO at its usual sites, which are only the last layers of its head.
    """

    spec: str
    is_usual: bool = False
    is_trained: bool = False
    had_no_dropout: bool = False
    bears_usual_rate: bool = False

    def check_rate(self, rate: object) -> None:
        """For a caller that sees no rows, on which it could try one."""
        if self.had_no_dropout and rate is None and not self.bears_usual_rate:
            raise OptionError(
                f"by its config or its kind, the model was trained without dropout, so a rate of {DEFAULT_RATE} may "
                "ruin its answers. Give --rate. `onnxdrop mc-infer MODEL ROWS` finds a safe one, and names it at its "
                "end."
            )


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
    basis: Basis


def choose_sites(
    model: ModelProto,
    spec: str | Sequence[str] | None,
    rate: float | None,
    has_dropout: bool,
    config: Config | None = None,
) -> Choice:
    """Resolve `spec`, where None is "auto". An item's own rate beats `rate`, which beats those of the model's `config`.

    The model is only read.

    Raises:
        OptionError: `spec` or `rate` is never valid.
        ModelError: an item matches nothing in this model.
    """
    parsed = parse(spec)
    if rate is not None:
        rate = checked_rate(rate, "rate")
    if has_dropout and not parsed.patterns and parsed.last is None and parsed.words.keys() <= {AUTO, USUAL, EXISTING}:
        own = _first(*map(parsed.words.get, (EXISTING, AUTO, USUAL)), rate)
        return Choice(True, own, (), (), Basis(str(parsed)))
    return choose_among(find(flow_for(model, parsed)), parsed, rate, has_dropout, config)


def flow_for(model: ModelProto, spec: Spec) -> Flow:
    return Flow(model, spec.main_only, fixed_queries=spec.fixed_queries)


def choose_among(
    findings: Findings, spec: Spec, rate: float | None, has_dropout: bool, config: Config | None = None
) -> Choice:
    word = next((each for each in (AUTO, TRAINED) if each in spec.words), None)
    follows_config = word == TRAINED or (word == AUTO and not has_dropout)
    trained, misfit = _stated(findings, config or {}, strict=follows_config)
    if word == TRAINED and not trained:
        why = misfit or "no config.json of this model lies beside it"
        raise ModelError(
            f"sites asks for the dropout that the model was trained with, but {why}. Give the sites and rates "
            f"yourself, as in ffn=0.1,head=0.2. {_what_there_is(findings, has_dropout)}"
        )
    others = {name: own for name, own in spec.words.items() if name != word}
    if word and follows_config and trained and trained.rates:
        own = spec.words[word]
        kinds = {kind: _first(own, stated if rate is None else None) for kind, stated in trained.rates.items()}
        # An embedding comes before every block.
        kinds = {kind: each for kind, each in kinds.items() if not (spec.last and kind in _BEFORE_BLOCKS)}
        kinds |= {name: _first(each, kinds.get(name)) for name, each in others.items()}
        even = spec.even_paths or (trained.even_paths and not kinds.keys().isdisjoint(PATHS))
        spec = replace(spec, words=kinds, fixed_queries=trained.findings.flow.fixed_queries, even_paths=even)
        choice = _choose(trained.findings, spec, rate, has_dropout, says_so=False)
        notices = dict.fromkeys((*trained.notices, *choice.notices))
        return replace(choice, notices=tuple(notices), basis=Basis(str(spec), is_trained=True))

    had_none = bool(trained and not trained.rates)
    if word:
        spec = replace(spec, words={USUAL: spec.words[word], **others})
    choice = _choose(findings, spec, rate, has_dropout, says_so=not had_none)
    if follows_config and misfit:
        told = f"the sites that the model was trained with are not used: {misfit}. --sites gives them by kind."
        choice = replace(choice, notices=(told, *choice.notices))
    lacks_rate = None in (spec.words | spec.patterns).values()
    is_head = (config or {}).get("model_type") == YOLO and all(site.kind == "head" for site in choice.sites)
    basis = replace(choice.basis, had_no_dropout=had_none and lacks_rate and not has_dropout, bears_usual_rate=is_head)
    return replace(choice, basis=basis)


def _stated(findings: Findings, config: Config, *, strict: bool) -> tuple[Trained | None, str | None]:
    """The config's dropout in this graph, or else why it has none there. Only if `strict` is a bad rate an error."""
    try:
        training = training_of(config)
        return (trained_sites(findings, training) if training else None), None
    except MisfitError as error:
        return None, str(error)
    except ModelError:
        if strict:
            raise
        return None, None


def _choose(findings: Findings, spec: Spec, rate: float | None, has_dropout: bool, *, says_so: bool) -> Choice:
    """For a spec that needs no config. With `says_so`, a notice tells of the usual sites."""
    if EXISTING in spec.words and not has_dropout:
        raise ModelError(
            f"sites asks for the model's existing dropout, but it has none: an export in eval mode drops it. "
            f"{_what_there_is(findings, has_dropout)}"
        )
    existing = has_dropout and not spec.words.keys().isdisjoint((USUAL, EXISTING))
    guessed = USUAL in spec.words and not has_dropout
    kinds = {kind: own for kind, own in spec.words.items() if kind not in (USUAL, EXISTING)}
    findings = with_further(findings, kinds)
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
        kinds = {kind: _first(kinds.get(kind), spec.words[USUAL]) for kind in (*family.kinds, *kinds)}

    def at(own: float | None) -> float:
        return next(each for each in (own, rate, DEFAULT_RATE) if each is not None)

    sites = [replace(site, rate=at(kinds[site.kind])) for site in findings.sites if site.kind in kinds]
    if not spec.even_paths:
        sites = _with_rising_paths(sites)
    notices: list[str] = []
    if spec.last is not None:
        sites = _last_blocks(sites, spec, notices)
    for pattern, own in spec.patterns.items():
        sites.extend(replace(site, rate=at(own)) for site in _named(findings, pattern, has_dropout))
    sites = _vacant(findings.flow, _distinct(findings.flow, sites), existing, notices)
    if not sites and not existing:
        raise ModelError("every chosen site already has an onnxdrop node. Choose the sites 'existing' to use them.")
    if guessed and says_so:
        notices.insert(
            0,
            f"the model has no dropout, so it gets the usual placement for a {family.name}: {_summary(sites)}. "
            "The rate is not calibrated.",
        )
    notices.extend(each.notice for each in findings.unseen if guessed or not kinds.keys().isdisjoint(each.kinds))
    existing_rate = _first(spec.words.get(EXISTING), spec.words.get(USUAL), rate) if existing else None
    if guessed:
        chosen = (*(site.kind for site in sites), *spec.words)
        spec = replace(spec, words={kind: kinds[kind] for kind in chosen if kind in kinds})
    return Choice(existing, existing_rate, tuple(sites), tuple(notices), Basis(str(spec), is_usual=guessed))


def _with_rising_paths(sites: list[Site]) -> list[Site]:
    """Stochastic depth rises evenly from nothing in the first block to its rate in the last."""
    totals, seen, kept = Counter(site.kind for site in sites), Counter[str](), []
    for site in sites:
        if site.kind not in PATHS:
            kept.append(site)
        elif before := seen[site.kind]:
            kept.append(replace(site, rate=site.rate * before / (totals[site.kind] - 1)))
        seen[site.kind] += 1
    return kept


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
    last_end = [site for site in sites if site.kind == "stack-out"][-1:]
    return [
        site
        for site in sites
        if site.kind in ("head", "head-in") or site in last_end or (site.block is not None and site.block >= first)
    ]


def _named(findings: Findings, pattern: str, has_dropout: bool) -> list[Site]:
    flow = findings.flow
    names = [*flow.inputs, *flow.producer, *(each.name for each in flow.model.graph.initializer)]
    glob = re.compile(fnmatch.translate(pattern))
    matches = [pattern] if pattern in names else [name for name in names if glob.match(name)]
    if not matches:
        close = difflib.get_close_matches(pattern, [*WORDS, *_usable(flow, names)], n=3)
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
    kept = [site for site in sites if site.kind in _STACKING]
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
