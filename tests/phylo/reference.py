"""Float64 references that share no code with the library."""

import itertools

import numpy as np
from scipy import linalg, special

ALLOWED = np.array(
    [[base in bases for base in "ACGT"] for bases in "A C G T AG CT CG AT GT AC CGT AGT ACT ACG ACGT".split()]  # noqa: SIM905
)


def rate_matrix(exchangeabilities, frequencies):
    frequencies, matrix = np.asarray(frequencies, float), np.zeros((4, 4))
    for (i, j), value in zip(itertools.combinations(range(4), 2), np.asarray(exchangeabilities, float), strict=True):
        matrix[i, j], matrix[j, i] = value * frequencies[j], value * frequencies[i]
    matrix -= np.diag(matrix.sum(1))
    return matrix / -(frequencies @ np.diag(matrix))


def _parts(columns, codes):
    """Return the root's distribution, the matrices [K, B, 4, 4] and the bases allowed, [T, N, 4]."""
    model = columns.substitution.as_gtr()
    times = np.outer(np.asarray(columns.state_rates, float), np.asarray(columns.tree.lengths, float))
    moves = linalg.expm(times[..., None, None] * rate_matrix(model.exchangeabilities, model.frequencies))
    return np.asarray(model.frequencies, float), moves, ALLOWED[np.nan_to_num(np.asarray(codes), nan=14).astype(int)]


def enumerated(columns, codes):
    """Return p(column, base at node | state), [T, K, nodes, 4], as a sum over all bases at all nodes."""
    (root, moves, allowed), parents = _parts(columns, codes), columns.tree.parents
    bases = np.array(list(itertools.product(range(4), repeat=len(parents) + 1)))
    prior = root[bases[:, -1]] * np.prod([moves[:, b, bases[:, p], bases[:, b]] for b, p in enumerate(parents)], 0)
    fits = np.all([allowed[:, leaf, bases[:, leaf]] for leaf in range(allowed.shape[1])], 0)
    return np.tensordot(fits[:, None] * prior[None], np.eye(4)[bases], 1)


def pruned(columns, codes):
    """Return log p(column | state), [T, K]."""
    (root, moves, allowed), parents = _parts(columns, codes), columns.tree.parents
    below = np.zeros((len(parents) + 1, len(allowed), len(moves), 4))
    with np.errstate(divide="ignore"):
        below[: allowed.shape[1]] = np.log(allowed.astype(float)).swapaxes(0, 1)[:, :, None]
        for node, parent in enumerate(parents):
            below[parent] += special.logsumexp(np.log(moves[:, node]) + below[node][:, :, None], -1)
        return special.logsumexp(below[-1] + np.log(root), -1)
