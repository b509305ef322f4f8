"""What `fit` returns."""

import dataclasses

import numpy as np

from abreast.mapping import Plan
from abreast.trees import Members


@dataclasses.dataclass(frozen=True)
class Run:
    """The outcome of `fit`.

    Attributes:
        members: the trained members.
        history: `history["loss"]` has shape `(epochs, members)`: the mean training loss over each
            epoch's examples, and NaN once a member has failed.
        failed: the members whose loss or update stopped being finite.
        plan: how the epochs ran; None if none did.
    """

    members: Members
    history: dict[str, np.ndarray]
    failed: list[int]
    plan: Plan | None
