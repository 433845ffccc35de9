"""Arms that fail on request, and that log each evaluation in a file."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from igl.arms import PCA, Arm, FittedArm, LinearMap


@dataclass
class FaultyMap(FittedArm):
    inner: LinearMap
    fault: str

    def encode(self, states, k):
        directory = os.environ.get("FAULT_DIRECTORY")
        if directory and len(states) > 64:  # a whole chunk, and not the few rows of the independence check
            with Path(directory, "calls").open("a") as file:
                file.write(f"{float(self.inner.mean[0]):.4f} {k} {torch.get_num_threads()}\n")
            if Path(directory, f"raise-{k}").exists():
                raise ZeroDivisionError("<b>asked</b> to fail")
            if Path(directory, f"crash-{k}").exists():
                os.kill(os.getpid(), 9)
            allocation = torch.ones(2**29) if Path(directory, f"allocate-{k}").exists() else None
            while Path(directory, f"block-{k}").exists() or allocation is not None:
                Path(directory, f"blocked-{os.getpid()}").write_text(os.environ.get("SLURM_JOB_ID", ""))
                time.sleep(0.1)
        if self.fault == "raises":
            raise ZeroDivisionError("asked to fail")
        if self.fault == "wide":
            return self.inner.encode(states, k + 1)
        if self.fault == "stash":
            self.stash = states
        code = self.inner.encode(states, k)
        return {"peek": code + 0.1 * code.roll(-1, 0), "undefined": code * torch.nan}.get(self.fault, code)

    def decode(self, z):
        return self.stash if self.fault == "stash" else self.inner.decode(z)


@dataclass
class FaultyArm(Arm):
    fault: str = "none"

    def fit(self, data):
        return FaultyMap(PCA().fit(data), self.fault)
