"""Loss as a function of k: the data, its statistics, the search and the evaluation loop. Needs no torch."""

from igl.curves.loop import CurveRequest, evaluate_curve
from igl.curves.losses import ChunkLosses, LossBudget, LossCurve

__all__ = ["ChunkLosses", "CurveRequest", "LossBudget", "LossCurve", "evaluate_curve"]
