"""Where dropout can go in a model that has none, and which of those places `--sites` selects."""

from onnxdrop.passes.sites.choose import Basis, Choice, choose_sites
from onnxdrop.passes.sites.site import KINDS, Site
from onnxdrop.passes.sites.spec import SPEC_HELP
from onnxdrop.passes.sites.survey import Share, Survey, survey_sites

__all__ = ["KINDS", "SPEC_HELP", "Basis", "Choice", "Share", "Site", "Survey", "choose_sites", "survey_sites"]
