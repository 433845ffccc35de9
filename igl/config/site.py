"""The address of the states that are projected."""

from typing import NamedTuple

SITE_NAMES = ("hidden_states", "residual")


class Site(NamedTuple):
    """The output of block `layer`. For the last block, `hidden_states` is after the final norm."""

    layer: int
    name: str = "hidden_states"
