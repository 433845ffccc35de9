"""Arms that project on a nested family of subspaces."""

from dataclasses import dataclass

import torch
from torch import Tensor

from igl.arms.base import Arm, FitData, FittedArm, validate_fit_data
from igl.config.arms import FisherSettings
from igl.errors import IGLConfigError
from igl.kernels import matmul
from igl.validation import validate_k, validate_positive

_BATCH_ROWS = 4096


@dataclass(frozen=True, eq=False)
class LinearMap(FittedArm, stored_module="igl.arms.linear"):
    """The code at k is `(states - mean) @ encoder[:k].T`, and it decodes to `z @ decoder[:k] + mean`."""

    mean: Tensor  # [C]
    encoder: Tensor  # [C, C]
    decoder: Tensor  # [C, C]
    min_k = 0

    def encode(self, states: Tensor, k: int) -> Tensor:
        if states.shape[-1] != len(self.mean):
            raise IGLConfigError(f"this arm takes states [N, {len(self.mean)}], not {list(states.shape)}")
        axes = self.encoder[: validate_k(k, len(self.mean), 0)]
        return matmul.linear(states.to(self.mean) - self.mean, axes).to(states.device)

    def decode(self, z: Tensor) -> Tensor:
        axes = self.decoder[: validate_k(z.shape[-1], len(self.mean), 0)]
        return matmul.linear(z.to(self.mean), axes.T, self.mean).to(z.device)


def compute_mean(states: Tensor) -> Tensor:
    """The fp64 mean [C] of `states` [N, C]."""
    sums = [rows.sum(0, dtype=torch.float64) for rows in states.split(_BATCH_ROWS)]
    return sum(sums[1:], sums[0]) / len(states)


def _compute_moments(states: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance in fp64, since an attention sink's variance can be 10⁸ times the smallest."""
    mean = compute_mean(states)
    return mean, matmul.compute_gram(rows.double() - mean for rows in states.split(_BATCH_ROWS)) / len(states)


def _compute_principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The variances in descending order, and their axes as rows."""
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0).clamp_min(0), axes.T.flip(0)


def _create_linear_map(mean: Tensor, encoder: Tensor, decoder: Tensor) -> LinearMap:
    return LinearMap(mean.float(), encoder.float().contiguous(), decoder.float().contiguous())


def fit_fisher_basis(states: Tensor, metric: Tensor | None, damping: float) -> tuple[LinearMap, Tensor]:
    """The principal components after whitening by the square root of `metric`, and their variances [C]."""
    mean, covariance = _compute_moments(states)
    metric = torch.eye(len(mean)) if metric is None else metric
    eigenvalues, directions = _compute_principal_axes(metric.to(mean))
    if not eigenvalues.mean() > 0:
        raise IGLConfigError("the Fisher metric is zero: the model's output does not depend on this layer")
    roots = (eigenvalues / eigenvalues.mean() + damping).sqrt()[:, None]
    whitening = directions * roots
    variances, axes = _compute_principal_axes(whitening @ covariance @ whitening.T)
    return _create_linear_map(mean, axes @ whitening, axes @ (directions / roots)), variances.float()


@dataclass
class PCA(Arm):
    """The k directions of the most variance."""

    def fit(self, data: FitData) -> LinearMap:
        mean, covariance = _compute_moments(validate_fit_data(data).states)
        axes = _compute_principal_axes(covariance)[1]
        return _create_linear_map(mean, axes, axes)


@dataclass
class Random(Arm):
    """The baseline: k random orthogonal directions around the mean, drawn with `FitData.seed`."""

    def fit(self, data: FitData) -> LinearMap:
        mean, generator = (
            compute_mean(validate_fit_data(data).states),
            torch.Generator().manual_seed(data.seed),
        )
        noise = torch.randn(len(mean), len(mean), generator=generator, dtype=torch.float64)
        axes = torch.linalg.qr(noise).Q.T.to(mean.device)
        return _create_linear_map(mean, axes, axes)


@dataclass(kw_only=True)
class Fisher(FisherSettings, Arm):
    """PCA in `FitData.metric` plus `damping` times its mean diagonal. Without a metric, `fit` raises."""

    needs = ("metric",)

    def __post_init__(self) -> None:
        validate_positive("damping", self.damping)

    def fit(self, data: FitData) -> LinearMap:
        if validate_fit_data(data).metric is None:
            raise IGLConfigError("the fisher arm needs FitData.metric: get it from igl.nlp.fisher_metric")
        return fit_fisher_basis(data.states, data.metric, self.damping)[0]
