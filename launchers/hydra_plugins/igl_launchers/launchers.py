"""`hydra/launcher=local` and `slurm`: plan the cells, call a runner, and summarise."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf


class CellLauncher(Launcher):
    """Runs on Slurm if its config is a `SlurmConfig`, and otherwise on this machine."""

    def __init__(self, **_settings: Any) -> None:
        """The settings are read from the config, where they keep their types."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.loader, self.hydra = hydra_context.config_loader, config.hydra

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from igl.config.schema import SlurmConfig
        from igl.sweep.planning import compose, planner
        from igl.sweep.runners import local, sbatch, slurm, summary

        settings: Any = OmegaConf.to_object(self.hydra.launcher)
        if isinstance(settings, SlurmConfig):
            sbatch.validate_slurm_config(settings)
        directories = [source.path for source in self.hydra.runtime.config_sources if source.schema == "file"]
        configs = compose.compose_configs(self.loader, self.hydra.job.config_name, job_overrides)
        plan = planner.create_plan(configs, planner.SweepInputs(directories))
        if plan.dry_run:
            summary.log_dry_run(plan)
        elif not isinstance(settings, SlurmConfig) or slurm.run_on_slurm(plan, settings):
            errors = {} if isinstance(settings, SlurmConfig) else local.run_locally(plan, settings.workers)
            if summary.finish_sweep(plan, errors)[1]:
                raise SystemExit(1)
        return [JobReturn(overrides=overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
