"""Structures for how the hidden state moves. In every matrix, entry [i, j] is for the move from state i to state j."""

from jhmm.transitions.banded import Banded
from jhmm.transitions.base import Transition
from jhmm.transitions.continuous import Continuous
from jhmm.transitions.dense import Dense
from jhmm.transitions.higher_order import HigherOrder
from jhmm.transitions.logistic import Logistic
from jhmm.transitions.sparse import Sparse
from jhmm.transitions.switch import Switch

__all__ = ["Banded", "Continuous", "Dense", "HigherOrder", "Logistic", "Sparse", "Switch", "Transition"]
