"""Expands a command line into jobs. `layer=all` stays whole: the plan expands it for each model."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from igl.errors import IGLConfigError


def _expand_override(override: Override) -> Iterable[str]:
    if not override.is_sweep_override():
        return [override.input_line or ""]
    if not override.is_discrete_sweep():
        raise IGLConfigError(f"cannot sweep {override.input_line}: give a list, a range() or a glob()")
    values = list(override.sweep_string_iterator())
    if not values:
        raise IGLConfigError(f"{override.input_line} matches nothing")
    return [f"{override.get_key_element()}={value}" for value in values]


class CellSweeper(Sweeper):
    """Passes all combinations of the swept values to the launcher, in one batch."""

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if not config.hydra.launcher._target_.startswith(f"{__package__}."):
            raise IGLConfigError("igl needs one of its own launchers: hydra/launcher=local or slurm")
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> Any:
        assert self.hydra_context is not None and self.launcher is not None
        parser = OverridesParser.create(config_loader=self.hydra_context.config_loader)
        overrides = parser.parse_overrides([f"{k}={v}" for k, v in self.params.items()] + arguments)
        axes = {override.get_key_element(): _expand_override(override) for override in overrides}
        return self.launcher.launch(list(product(*axes.values())), initial_job_idx=0)
