"""Measure how many dimensions a layer of a HuggingFace causal language model needs."""

from igl.errors import require_nlp_extra


def require_transformers() -> None:
    """Raise `IGLDependencyError`, with the install command, unless the `[nlp]` extra is installed."""
    require_nlp_extra("transformers", "torch")


require_transformers()

from igl.nlp.activations import ActivationSet, extract_activations
from igl.nlp.closures import ContinueFrom, HeadClosure, resolve_head
from igl.nlp.gradients import ChunkKL, fisher_metric
from igl.nlp.patch import patched
from igl.nlp.requirement import RequirementReport, requirement_dimension, search_dimension
from igl.scoring.bottleneck import Projector

__all__ = ["ActivationSet", "ContinueFrom", "HeadClosure", "Projector", "RequirementReport", "resolve_head"]
__all__ += ["extract_activations", "require_transformers", "requirement_dimension", "search_dimension"]
__all__ += ["ChunkKL", "fisher_metric", "patched"]
