"""The built-in arms' settings. They need no torch, so the sweep's schemas share them."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class FisherSettings:
    damping: float = 0.1  # added to the metric's diagonal, as a fraction of its mean


@dataclass(kw_only=True)
class LearnedSettings(FisherSettings):
    steps: int = 1500  # on the squared error in the Fisher metric
    finetune_steps: int = 0  # then on the true KL, one chunk a step
    batch_size: int = 1024
    learning_rate: float = 0.003
    weight_decay: float = 0.5
    encoder_hidden: int = 128
    patience: int = 4  # early stopping: consecutive validations, of ten, without improvement


@dataclass(kw_only=True)
class AutoencoderSettings(LearnedSettings):
    hidden: int = 0  # the decoder's units; 0 for four times the width, and at least 1024


@dataclass(kw_only=True)
class ChartSettings(LearnedSettings):
    steps: int = 1000  # each step costs more, and the ridge regression compensates for fewer
    kernel: str = "gaussian"  # or laplacian, cauchy
    anchors: int = 0  # 0 for four times the width, from 1024 to 8192
    readout_states: int = 32768  # saved with the arm, to solve its readout at each k
