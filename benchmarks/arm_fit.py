"""Each arm's fit on random states of width 768 and 4096, without a model.

    python benchmarks/arm_fit.py [N_STATES]

The learned arms run a few steps, and the time of their default number is scaled from those.
"""

import json
import statistics
import sys
import time

from common import header, row, timed

STEPS = 12  # with ten held-out checks at most, they go in pairs


def fit(name: str, width: int, count: int) -> dict[str, float]:
    import torch

    import igl.arms
    from igl.arms.learned import LearnedArm, TrainingRun

    states = torch.randn(count, width).mul_(torch.linspace(0, -4, width).exp())
    arm, stamps, batch_loss = getattr(igl.arms, name)(), [], TrainingRun.compute_batch_loss

    def stamped(*arguments: object) -> torch.Tensor:
        stamps.append(time.perf_counter())
        return batch_loss(*arguments)

    if isinstance(arm, LearnedArm):
        default, arm.steps, arm.patience, TrainingRun.compute_batch_loss = arm.steps, STEPS, STEPS, stamped
    started = time.perf_counter()
    fitted = arm.fit(igl.arms.FitData(states, torch.eye(width), states[:8].clone()))
    seconds = {"fit": time.perf_counter() - started}
    if stamps:
        seconds["step"] = statistics.median(b - a for a, b in zip(stamps[::2], stamps[1::2], strict=True))
        seconds["fit"] += seconds["step"] * (default - STEPS)
    if name == "Chart":
        started = time.perf_counter()
        fitted._solve_readout(width // 4)
        seconds["readout"] = time.perf_counter() - started
    return seconds


if sys.argv[1:2] == ["--one"]:
    print(json.dumps(fit(*json.loads(sys.argv[2]))))
else:
    count = int(sys.argv[1]) if sys.argv[1:] else 200_000
    header(f"{count:,} states", "width", "fit", "a step", "a readout", "fit against PCA", "peak memory")
    for width in (768, 4096):
        baseline = None
        for name in ("PCA", "Fisher", "Autoencoder", "Chart"):
            run = timed(sys.executable, __file__, "--one", json.dumps([name, width, count]))
            seconds = json.loads(run.output)
            baseline = baseline or seconds["fit"]
            times = (
                f"{seconds[part]:.2f} s" if part in seconds else "" for part in ("fit", "step", "readout")
            )
            row(name, width, *times, f"{seconds['fit'] / baseline:.1f}×", f"{run.gigabytes:.1f} GB")
