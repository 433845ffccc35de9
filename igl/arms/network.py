"""The network of both learned arms: a correction to the `fisher` solution, in its coordinates.

Rows may keep different numbers of coordinates, so a code is a full-width row with zeros after the first k.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from igl.kernels import matmul

_KNOT_COUNT = 16  # of the piecewise-linear dependence of the units' thresholds on k
_ENCODER_GAIN = 0.3  # early in training, a noisy code costs more than a better one gains
_MAX_INPUT_VARIANCE = 20  # in typical variances; smaller coordinates keep their relative sizes
_SQUASH_LIMIT = 4  # the mean square, in typical ones, above which a row is scaled down as an outlier
_MLP_BIAS, _KERNEL_BIAS = -0.7, 5.0  # initial thresholds, at which a minority of the units is active
_SHARPNESS_RANGE = (0.125, 1.0, 4)  # of the chart's initial kernel scales: smallest, largest, count

# Green's functions of the squared distance to an anchor. The factors keep the readout's weights small.
KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": lambda d: 4 * torch.exp2(-d),
    "laplacian": lambda d: torch.exp2(3 - 2 * (d + 0.25).sqrt()),
    "cauchy": lambda d: 4 * (1 + d / 2).reciprocal().square(),
}


def _get_kept_mask(rows: Tensor, ks: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device) < ks[:, None]


class Network(nn.Module):
    """`kernel` names the chart's kernel; with None the decoder is an MLP. The tensors' names are stored."""

    def __init__(self, weights: dict[str, Tensor], scales: dict[str, Tensor], kernel: str | None) -> None:
        super().__init__()
        self.weights = nn.ParameterDict(list(weights.items())).requires_grad_(False)
        self.scales, self.kernel, self.compute_dtype = scales, kernel, torch.float32
        self.active_width = len(weights["mend"])  # the coordinates that the encoder moves and the units read

    def _linear(self, name: str, x: Tensor, *extra_columns: Tensor) -> Tensor:
        weight, bias = self.weights[name].to(self.compute_dtype), self.weights.get(f"{name}_bias")
        weight = torch.cat([weight, *extra_columns], 1) if extra_columns else weight
        return matmul.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))

    def _normalize(self, z: Tensor, ks: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates of about unit size, with outliers bounded, and their mean square."""
        x, ks = z * self.scales["input"][: z.shape[1]].to(z.dtype), ks.clamp_max(z.shape[1])
        level = self.scales["level"][ks - 1, None]
        mean_square = torch.linalg.vector_norm(x, 2, 1, keepdim=True).float().square() / (level * ks[:, None])
        squash = (1 + 1 / _SQUASH_LIMIT) / (1 + mean_square / _SQUASH_LIMIT)
        return x * (squash / level).sqrt().to(x.dtype), mean_square * squash

    def encode(self, u: Tensor, ks: Tensor) -> Tensor:
        """The codes [N, C] of the coordinates `u` [N, C], where row i keeps `ks[i]` of them."""
        x = self._normalize(u, torch.full_like(ks, u.shape[1]))[0]
        hidden = functional.gelu(self._linear("encoder_in", x))
        shift = self._linear("encoder_out", hidden * (_ENCODER_GAIN * self.scales["output"]))
        return (u + functional.pad(shift, (0, u.shape[1] - self.active_width))) * _get_kept_mask(u, ks)

    def compute_features(self, z: Tensor, ks: Tensor) -> Tensor:
        """The decoder's hidden units [N, units]."""
        x, mean_square = self._normalize(z[:, : self.active_width], ks)
        knots = torch.arange(_KNOT_COUNT, device=z.device)
        k_basis = (1 - ((ks[:, None] / z.shape[1]).sqrt() * (_KNOT_COUNT - 1) - knots).abs()).relu().to(x)
        if self.kernel is None:
            hidden = functional.relu(self._linear("decoder_in", torch.cat([x, k_basis], 1)))
            return hidden * hidden
        # γ‖x − a‖² is affine in (x, ‖x‖²), so one matmul gives every distance. The threshold lets an anchor
        # lie off the chart, as the sources of a method of fundamental solutions do.
        sharpness = self.weights["log_sharpness"].to(self.compute_dtype).exp()[:, None]
        distances = self._linear("decoder_in", torch.cat([x, k_basis, (mean_square - 1).to(x)], 1), sharpness)
        return KERNELS[self.kernel](functional.relu(distances))

    def decode(self, z: Tensor, ks: Tensor, features: Tensor | None = None) -> Tensor:
        """The coordinates [N, C]. Dropped ones and kept ones have separate weights."""
        features = self.compute_features(z, ks) if features is None else features
        kept = self._linear("mend", features[:, : self.weights["mend"].shape[1]]) * _ENCODER_GAIN
        kept = functional.pad(kept, (0, z.shape[1] - self.active_width))
        dropped = self._linear("decoder_out", features)
        correction = torch.where(_get_kept_mask(z, ks), kept, dropped)
        return torch.addcmul(z, correction.to(z.dtype), self.scales["output"].to(z.dtype))

    def forward(self, u: Tensor, ks: Tensor) -> Tensor:
        return self.decode(self.encode(u, ks), ks)


def initialize_network(
    variances: Tensor,
    typical_k: int,
    sizes: tuple[int, int, int],
    kernel: str | None,
    generator: torch.Generator,
) -> Network:
    """A network equal to `fisher`. `sizes` are the active width, encoder units and decoder units."""
    (active_width, encoder_units, units), width, device = sizes, len(variances), variances.device
    variances = variances.cpu() + 1e-12 * float(variances[0]) + 1e-30
    input_scale = (variances + _MAX_INPUT_VARIANCE * variances[typical_k - 1]).rsqrt()
    level = (variances * input_scale.square()).cumsum(0) / torch.arange(1, width + 1)
    scales = {"input": input_scale, "level": level, "output": variances[typical_k - 1].sqrt()}
    encoder_in, decoder_in = (torch.randn(n, width, generator=generator) for n in (encoder_units, units))
    decoder_in *= (1 if kernel is None else 2) / math.sqrt(typical_k)
    weights = {
        "encoder_in": encoder_in * (1 / math.sqrt(width)),
        "encoder_in_bias": torch.zeros(encoder_units),
        "encoder_out": torch.zeros(active_width, encoder_units),
        "decoder_in": functional.pad(decoder_in[:, :active_width], (0, _KNOT_COUNT)),
        "decoder_in_bias": torch.full((units,), _MLP_BIAS if kernel is None else _KERNEL_BIAS),
        "decoder_out": torch.zeros(width, units),
        "decoder_out_bias": torch.zeros(width),
        "mend": torch.zeros(active_width, min(units, encoder_units)),
    }
    if kernel is not None:
        logs = torch.linspace(*_SHARPNESS_RANGE).log()
        weights["log_sharpness"] = logs[torch.arange(units) % len(logs)]
    return Network(weights, {name: scale.to(device) for name, scale in scales.items()}, kernel).to(device)
