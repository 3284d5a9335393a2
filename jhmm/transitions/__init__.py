"""How the hidden state moves. Rows are the state left."""

from jhmm.transitions.banded import Banded
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense
from jhmm.transitions.sparse import Sparse
from jhmm.transitions.switch import Switch

__all__ = ["Banded", "Dense", "Sparse", "Switch", "Transition"]
