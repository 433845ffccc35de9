"""The input and the output of a fit."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from igl.errors import IGLConfigError
from igl.validation import validate_k

NEEDS = ("metric", "held_out", "kl")
FITTED_ARM_CLASSES: dict[tuple[str, str], type["FittedArm"]] = {}  # by stored name; all that a file can name
_VERIFICATION_ROWS = 64
_SINK_NORM_RATIO = 5  # over the median. Ordinary states stay below 3, and sinks reach 10 to 100


def find_sinks(norms: Tensor) -> Tensor:
    """Which of the states with `norms` [N] are attention sinks, such as a separator or BOS in mid-chunk."""
    return norms > _SINK_NORM_RATIO * norms.median()


def _to_tensor(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor | np.ndarray):
        raise IGLConfigError(f"{name} must be a tensor or an array, not a {type(values).__name__}")
    return torch.as_tensor(values)


class KL(Protocol):
    """The differentiable KL(intact ‖ rebuilt) of each of some chunks; see `igl.nlp.ChunkKL`."""

    def __len__(self) -> int: ...

    def __call__(self, index: int, rebuild: Callable[[Tensor], Tensor]) -> Tensor: ...


class TrainingCheckpoint(Protocol):
    """Storage for tensors that outlives a killed job."""

    def load(self) -> dict[str, Tensor] | None: ...

    def save(self, tensors: dict[str, Tensor]) -> None: ...


@dataclasses.dataclass(frozen=True)
class FitData:
    """The input of `Arm.fit`. A sweep sets the optional fields that the arm names in `needs`.

    Raises `IGLConfigError` if a tensor has the wrong shape, or values that are not finite.
    """

    states: Tensor  # [N, C]
    metric: Tensor | None = None  # [C, C]
    held_out: Tensor | None = None  # [M, C], from other chunks than `states`
    kl: KL | None = None  # over the chunks that `states` came from
    held_out_kl: KL | None = None  # over the chunks that `held_out` came from
    seed: int = 42
    checkpoint: TrainingCheckpoint | None = None

    def __post_init__(self) -> None:
        for name in ("states", "metric", "held_out"):
            if (values := getattr(self, name)) is None:
                continue
            object.__setattr__(self, name, values := _to_tensor(name, values))
            shape, width = list(values.shape), (self.states.shape or [0])[-1]
            if shape[1:] != [width] or shape[0] == 0 or (name == "metric" and shape[0] != width):
                raise IGLConfigError(f"{name} cannot have the shape {shape} for states of shape [N, {width}]")
            if not torch.stack(values.aminmax()).isfinite().all():
                raise IGLConfigError(f"{name} has NaN or infinite values: load the model in float32")


def validate_fit_data(data: Any) -> FitData:
    """Require the argument of `Arm.fit`."""
    if not isinstance(data, FitData):
        raise IGLConfigError(f"fit takes a FitData, such as FitData(acts.fit), not a {type(data).__name__}")
    return data


class FittedArm(ABC):
    """An encoder and a decoder for every k, and so a `Projector`.

    Make a subclass a dataclass whose fields are tensors, dicts of tensors, other fitted arms or JSON values:
    it is then saved, loaded and moved between devices with no more code.
    """

    min_k: ClassVar[int] = 1  # 0 if `decode` maps an empty code to the mean state
    fitted_layer: ClassVar[int | None] = None  # an arm that a sweep saved has its own value

    def __init_subclass__(cls, stored_module: str | None = None, **options: Any) -> None:
        """`stored_module` keeps the class's name in saved files fixed, wherever the class is defined."""
        super().__init_subclass__(**options)
        cls._stored_name = (stored_module or cls.__module__, cls.__qualname__)  # type: ignore[attr-defined]
        FITTED_ARM_CLASSES[cls._stored_name] = cls  # type: ignore[attr-defined]

    @abstractmethod
    def encode(self, states: Tensor, k: int) -> Tensor:
        """Map `states` [N, C] to codes [N, k], each row independently."""

    @abstractmethod
    def decode(self, z: Tensor) -> Tensor:
        """Map codes `z` [N, k] to states [N, C], each row independently."""

    def __call__(self, states: Tensor, k: int) -> Tensor:
        """Encode and decode `states` [N, C]. Raises `IGLConfigError` for an invalid `k` or code shape."""
        states = _to_tensor("states", states)
        z = self.encode(states, k := validate_k(k, states.shape[-1], self.min_k))
        if not isinstance(z, Tensor) or z.shape != (len(states), k) or z.is_complex():
            actual = f"{z.dtype} {list(z.shape)}" if isinstance(z, Tensor) else type(z).__name__
            raise IGLConfigError(
                f"{type(self).__name__}.encode at k={k} returned {actual}: only k real numbers per token may "
                f"cross the bottleneck, so the code must have the shape [{len(states)}, {k}]"
            )
        # A new tensor, which cannot carry more than its k columns as a view or an attribute could.
        return self.decode(z.clone(memory_format=torch.contiguous_format))

    def get_fields(self) -> dict[str, Any]:
        """The constructor's arguments. Raises `IGLConfigError` unless the class is a dataclass."""
        if not dataclasses.is_dataclass(self):
            raise IGLConfigError(f"make {type(self).__name__} a dataclass, so that igl can save it")
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def to(self, device: torch.device | str) -> Self:
        """A copy whose tensors are on `device`."""

        def move_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: move_value(item) for name, item in value.items()}
            return value.to(device) if isinstance(value, Tensor | FittedArm) else value

        vars(result := type(self)(**move_value(self.get_fields())))["fitted_layer"] = self.fitted_layer
        return result


class Arm(ABC):
    """A method of projecting states to k dimensions. Its constructor takes its settings."""

    # Increment it when a change to a built-in arm changes its results. A user's arm is keyed by its source.
    version: ClassVar[int] = 1

    @property
    def needs(self) -> tuple[str, ...]:
        """Which of `NEEDS` to put in the `FitData`. A subclass may set a plain tuple."""
        return ()

    @abstractmethod
    def fit(self, data: FitData) -> FittedArm:
        """Fit an encoder and a decoder for every k to `data.states` [N, C]."""

    def estimate_bytes(self, width: int, state_count: int) -> int:
        """The file size of a fit on `state_count` states of `width`; by default, a linear map's."""
        return 4 * (2 * width + 1) * width


@torch.no_grad()
def verify_row_independence(arm: FittedArm, states: Tensor, k: int, name: str) -> None:
    """Raise `IGLConfigError` if anything but a row's own code affects its reconstruction."""
    states = states[:_VERIFICATION_ROWS]
    expected = arm(states.clone(), k)
    if not isinstance(expected, Tensor) or expected.shape != states.shape or not expected.isfinite().all():
        return  # scoring reports these errors
    rows = torch.arange(len(states) - 1, -1, -2, device=states.device)
    code = arm.encode(states[rows], k).clone()
    arm.encode(states[rows.roll(1) - 1], k)  # any state that `encode` keeps now belongs to other rows
    actual = arm.decode(code)
    atol = 1e-3 * ((states - states.mean(0)).norm(dim=1).median() + 1e-2 * states[rows].norm(dim=1))
    if actual.shape != states[rows].shape or not ((actual - expected[rows]).norm(dim=1) <= atol).all():
        raise IGLConfigError(
            f"arm {name!r} at k={k} reconstructs a row differently in another batch or at another index: "
            "encode and decode must be deterministic, treat each row on its own, and share only the code"
        )
