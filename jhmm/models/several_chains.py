"""What the factorial and the coupled HMM share."""

import abc
import math
from typing import Any

from jhmm.chain.views import View
from jhmm.initials.base import read_initial
from jhmm.models.base import Generative


class SeveralChains(Generative):
    """What models of M chains share: `initials`, and results and labels that are tuples with one entry a chain."""

    initials: tuple[Any, ...]

    def _read_initials(self, initials: Any, **others: Any) -> None:
        if not len(initials) or any(len(other) != len(initials) for other in others.values()):
            found = ", ".join(f"{name} has {len(other)}" for name, other in {"initials": initials, **others}.items())
            raise ValueError(f"Give one entry for each chain: {found}.")
        self._assign(initials=tuple(read_initial(each, f"initials[{m}]").as_field() for m, each in enumerate(initials)))

    @property
    @abc.abstractmethod
    def chain_sizes(self) -> tuple[int, ...]:
        """The number of states of each chain."""

    @property
    def num_states(self) -> int:
        """The number of joint states."""
        return math.prod(self.chain_sizes)

    @property
    def view(self) -> View:
        return View(self.chain_sizes, tuple(range(len(self.initials))))
