"""Arms: fit an encoder and a decoder to `FitData`. Independent of Hydra, output directories and models."""

from igl.errors import require_nlp_extra

require_nlp_extra("torch", "safetensors")

from igl.arms.base import NEEDS, Arm, FitData, FittedArm
from igl.arms.chart import Chart
from igl.arms.learned import Autoencoder
from igl.arms.linear import PCA, Fisher, LinearMap, Random
from igl.arms.saving import load, save

__all__ = ["NEEDS", "Arm", "FitData", "FittedArm", "LinearMap", "load", "save"]
__all__ += ["PCA", "Autoencoder", "Chart", "Fisher", "Random"]
