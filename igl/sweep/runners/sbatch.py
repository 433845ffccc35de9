"""Submit jobs through submitit."""

import os
import re
import shlex
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

import igl
from igl.config.schema import Resources, SlurmConfig
from igl.errors import IGLConfigError
from igl.jobs.status import SlurmError, run_slurm_command
from igl.jobs.submission import Submission
from igl.validation import validate_integer, validate_positive

_PRESERVED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_")
_OWN_OPTIONS = ("array", "dependency", "job-name", "output", "error", "wrap", "wait", "parsable", "quiet")
_GPU_OPTION = re.compile(r"gpu|gres|tres", re.IGNORECASE)
# An SBATCH_ variable overrides the script's option, so it is unset where igl sets that option.
_VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX", "requeue": "NO_REQUEUE"}


def validate_slurm_config(settings: SlurmConfig) -> None:
    """Raise `IGLConfigError` for a setting that is out of range, or could inject a line into a script."""
    for name in ("array_parallelism", "cells_per_job", "max_num_timeout", "max_requeues"):
        minimum = 0 if name.startswith("max") else 1
        validate_integer(f"hydra.launcher.{name}", getattr(settings, name), minimum)
    if not re.fullmatch(r"[^,\s]+", settings.name):
        raise IGLConfigError(f"hydra.launcher.name cannot hold a space or a comma: {settings.name!r}")
    for resources in (settings, settings.prepare, settings.collect):
        for name in ("timeout_min", "cpus_per_task", "mem_gb"):
            if getattr(resources, name) is not None:
                validate_positive(f"hydra.launcher.{name}", getattr(resources, name))
        for name in resources.additional_parameters:
            if not re.fullmatch(r"[a-z][a-z_-]*", name) or name.replace("_", "-") in _OWN_OPTIONS:
                raise IGLConfigError(f"hydra.launcher.additional_parameters cannot set {name!r}")
        for name, value in {**vars(resources), **resources.additional_parameters}.items():
            # A new line would end the #SBATCH comment and begin a command.
            if isinstance(value, str) and not value.isprintable():
                raise IGLConfigError(f"hydra.launcher's {name} cannot hold a control character: {value!r}")


def validate_log_directory(out: Path) -> None:
    """Raise `IGLConfigError` if Slurm's file name patterns cannot express `out`."""
    if re.search(r"[%\\]", str(out)) or not str(out).isprintable():
        raise IGLConfigError(f"Slurm cannot write logs under {str(out)!r}: remove %, \\ and new lines")


def override_resources(base: Resources, override: Resources) -> Resources:
    """`base`, with the values of `override` that are not None."""
    values = {name: value for name, value in vars(override).items() if value is not None}
    values["additional_parameters"] = base.additional_parameters | override.additional_parameters
    return replace(base, **values)


def get_collector_resources(settings: SlurmConfig) -> Resources:
    """The cells' resources, without a GPU, an exclusive node or much memory."""
    extras = {k: v for k, v in settings.additional_parameters.items() if not _GPU_OPTION.search(k)}
    extras.pop("exclusive", None)
    base = replace(settings, gpus_per_node=None, gres=None, constraint=None, additional_parameters=extras)
    return override_resources(replace(base, mem_gb=base.mem_gb and min(base.mem_gb, 8)), settings.collect)


def get_max_array_size() -> int:
    """The cluster's limit on the tasks of one job array."""
    config = run_slurm_command("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1001))


@contextmanager
def _isolate_environment(options: Sequence[str], *, gpus: bool) -> Iterator[None]:
    """Hides a surrounding allocation from sbatch, which would pass it on to the jobs."""
    names = {option.replace("-", "_") for option in (*options, *_OWN_OPTIONS)}
    overridden = {f"SBATCH_{_VARIABLE_NAMES.get(name, name).upper()}" for name in names}
    if "SLURM_JOB_ID" in os.environ:
        overridden |= {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
    hidden = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if (name.startswith(_ALLOCATION_PREFIXES) and name not in _PRESERVED_VARIABLES)
        or name in overridden
        or (not gpus and name.startswith("SBATCH_") and _GPU_OPTION.search(name))
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def _get_python_command() -> str:
    """Runs the igl that is running now. `-P` keeps a clone in the working directory from shadowing it."""
    root = str(Path(igl.__file__).parent.parent)
    is_installed = root in (*site.getsitepackages(), site.getusersitepackages())
    path = "" if is_installed else f'PYTHONPATH={shlex.quote(root)}"${{PYTHONPATH:+:$PYTHONPATH}}" '
    return f"{path}exec {shlex.quote(sys.executable)} -P"


def submit_tasks(
    submission: Submission,
    tasks: Sequence[Callable[[], None]],
    resources: Resources,
    *,
    dependency: Sequence[str] = (),
    parallelism: int = 1,
    gpus: bool = True,
) -> list[str]:
    """Submit one job or one array, and return an id for each task. Raises `SlurmError`."""
    parameters: dict[str, Any] = {f.name: getattr(resources, f.name) for f in fields(Resources)}
    extras = parameters.pop("additional_parameters")
    extras = {name.replace("_", "-"): value for name, value in extras.items() if value is not False}
    mem_gb, minutes = parameters.pop("mem_gb"), parameters.pop("timeout_min")
    parameters |= {"mem": mem_gb and f"{round(mem_gb * 1024)}M", "time": minutes}
    parameters["dependency"] = ",".join(dependency)
    parameters = {name: value for name, value in parameters.items() if value}
    extras = {"kill-on-invalid-dep": "yes", **({} if "no-requeue" in extras else {"requeue": True}), **extras}
    try:
        executor = submitit.SlurmExecutor(submission.log_directory, python=_get_python_command())
        executor.update_parameters(
            **parameters,
            job_name=submission.job_name,
            wckey=None,
            use_srun=False,
            stderr_to_stdout=True,
            array_parallelism=parallelism,
            additional_parameters=extras,
        )
        with _isolate_environment([*parameters, *extras], gpus=gpus):
            return [job.job_id for job in executor.submit_array(tasks)]
    except (FailedJobError, RuntimeError) as error:
        raise SlurmError(f"Slurm refused the job: {' '.join(str(error).split())}") from error
