"""Plan cells, and run them on this machine or on Slurm."""

from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def run(config: dict[str, Any], out: str | PathLike[str]) -> "pd.DataFrame":
    """Run one config in this process, without Hydra, and return the table of the directory `out`.

    `config` has the keys of `igl sweep --cfg job`, nested or dotted; those left out keep their defaults. A
    string for `model`, `data`, `arm` or `grid` names a built-in preset. Raises `IGLConfigError` for a bad
    setting, and `IGLError` if a cell fails.
    """
    from igl.sweep.planning.compose import resolve_settings
    from igl.sweep.planning.planner import create_plan
    from igl.sweep.runners.local import run_locally
    from igl.sweep.runners.summary import finish_sweep, raise_cell_errors

    plan = create_plan([resolve_settings(config, {"out": fspath(out), "dry_run": False})])
    table = finish_sweep(plan, errors := run_locally(plan, workers=1))[0]
    raise_cell_errors(errors)
    return table
