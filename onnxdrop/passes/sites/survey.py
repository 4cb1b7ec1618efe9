"""Every site of a model, and how much of its work each choice makes random."""

from dataclasses import dataclass

from onnx import ModelProto

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.passes import fused
from onnxdrop.passes.sites.choose import Choice, choose_among, flow_for
from onnxdrop.passes.sites.config import Config
from onnxdrop.passes.sites.family import family_of
from onnxdrop.passes.sites.find import find
from onnxdrop.passes.sites.flow import Flow, FlowNode
from onnxdrop.passes.sites.further import with_further
from onnxdrop.passes.sites.site import KINDS, Site
from onnxdrop.passes.sites.spec import AUTO, EXISTING, TRAINED, USUAL, parse
from onnxdrop.passes.sites.unseen import nodes_holding
from onnxdrop.passes.sites.work import work_by_node

_RANDOM = {schema.DROPOUT, "RandomUniformLike", "RandomUniform", "Bernoulli", *fused.OPS}


@dataclass(frozen=True)
class Share:
    """
    Attributes:
        spec: a value for `--sites`.
        sites: the number of nodes that it inserts.
        work: the fraction of the arithmetic that then runs once a sample; None if the shapes are unknown.
    """

    spec: str
    sites: int
    work: float | None


@dataclass(frozen=True)
class Survey:
    family: str
    sites: tuple[Site, ...]
    shares: tuple[Share, ...]
    notices: tuple[str, ...]


def survey_sites(model: ModelProto, has_dropout: bool, config: Config | None = None) -> Survey:
    flow = Flow(model)
    findings = find(flow)
    family = family_of(findings)
    present = {site.kind for site in findings.sites}
    specs = [AUTO, *[TRAINED, USUAL] * bool(config), *[EXISTING] * has_dropout]
    specs += [kind for kind in KINDS if kind in present]
    blocks = {site.block for site in findings.sites if site.kind in family.kinds} - {None}
    usual = ",".join(kind for kind in family.kinds if kind != "embedding") if has_dropout else AUTO
    specs.extend(f"{usual},last={count}" for count in (1, 2, 4) if count < len(blocks))
    costs = work_by_node(flow)
    shares, sites = [], findings.sites
    for spec in specs:
        try:
            choice = choose_among(findings, parse(spec), None, has_dropout, config)
        except ModelError:
            continue
        if spec == TRAINED:
            sites = with_further(findings, {site.kind for site in choice.sites}).sites
        if spec != TRAINED or choice.basis.is_trained:
            shares.append(Share(spec, len(choice.sites), _random_share(flow, choice, costs)))
    return Survey(family.name, sites, tuple(shares), tuple(each.notice for each in findings.unseen))


def share_of_work(model: ModelProto, sites: str | None, has_dropout: bool) -> float | None:
    """`Share.work` for any sites that need no config."""
    spec = parse(sites or (EXISTING if has_dropout else AUTO))
    flow = flow_for(model, spec)
    choice = choose_among(find(flow), spec, None, has_dropout)
    return _random_share(flow, choice, work_by_node(flow))


def _random_share(flow: Flow, choice: Choice, costs: dict[FlowNode, int] | None) -> float | None:
    if not costs or not any(costs.values()):
        return None
    starts = {flow.producer[name] for site in choice.sites for name in site.consumers}
    if choice.existing:
        starts.update(node for node in flow.nodes if node.op in _RANDOM)
        starts.update(nodes_holding(flow, _RANDOM))
    random: set[str] = set()
    work = 0
    for node in flow.nodes:
        if node in starts or not random.isdisjoint(node.reads):
            random.update(node.outputs)
            work += costs.get(node, 0)
    return work / sum(costs.values())
