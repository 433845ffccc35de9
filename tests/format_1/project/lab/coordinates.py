from dataclasses import dataclass

import torch
from ranking import rank_coordinates

from igl.arms import Arm, FittedArm


@dataclass
class CoordinateMap(FittedArm):
    tensors: dict[str, torch.Tensor]
    metadata: dict

    def encode(self, states, k):
        return states[:, self.tensors["order"][:k]]

    def decode(self, z):
        states = self.tensors["mean"].repeat(len(z), 1)
        states[:, self.tensors["order"][: z.shape[1]]] = z
        return states


@dataclass
class TopCoordinates(Arm):
    power: float = 1.0
    limit: float = 1.0

    def fit(self, data):
        if self.power == 0:
            raise ValueError("power must not be 0")
        tensors = {"mean": data.states.mean(0), "order": rank_coordinates(data.states, self.power)}
        return CoordinateMap(tensors, {"name": "café", "values": [self.power, 2, None, True]})
