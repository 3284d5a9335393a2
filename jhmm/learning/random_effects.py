"""Fit a population whose groups each deviate from it."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm.data.builders import number_in_order
from jhmm.data.containers import Batch
from jhmm.data.frames import Native
from jhmm.data.indexes import by_id
from jhmm.engine import compiled, is_outermost
from jhmm.learning.coordinates import space_of
from jhmm.learning.criteria import read_fitted
from jhmm.learning.gradients import warm_start
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.laplace import NO_MODES, Estimate, Laplace, Population
from jhmm.learning.loop import Evaluation, train_on_host
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    count_observations,
    make_fit,
    require_observations,
    require_possible,
    total_log_likelihood,
    with_ties_met,
)
from jhmm.models.base import Generative, Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import float_dtype, to_device
from jhmm.parameters.checks import read_nonnegative, require
from jhmm.parameters.deviations import Deviations, can_vary, entries_varied
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike, read_paths
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree

FIRST_SCALE = 0.3  # of a typical shift
SHORT = 0.2  # a step, in any coordinate
MAX_RETREATS = 8
NEGLIGIBLE_GAIN = 0.01  # nats: a seventh of a standard error from the top


@functools.partial(compiled, runs=1)
def _varying_entries(model: Model, covariates: Tree, named: dict[str, Array]) -> dict[str, tuple[Array, Array]]:
    """Return, by path, which of the named entries can vary, and their typical shifts."""
    constraints = space_of(model, Rules(), covariates).constraints
    return {
        path: (can_vary(each, named[path]), each.typical_shift()) for path, each in constraints.items() if path in named
    }


def _read_deviations(
    model: Model, batch: Batch, rules: Rules, vary: tuple[str, ...], scales: Mapping[str, ArrayLike] | None
) -> tuple[Deviations, np.ndarray]:
    """Return the deviations that `vary=` names, and their first scales, [Q]."""
    covariates = batch.packed.on_host().some_rows().covariates
    found = jax.device_get(_varying_entries(model, covariates, entries_varied(model, vary, rules)))
    varies = {path: mask for path, (mask, _) in found.items() if mask.any()}
    for name in vary or [""]:
        own = entries_varied(model, (name,), rules) if name else {}
        if not any(np.any(mask & varies.get(path, False)) for path, mask in own.items()):
            raise ValueError(
                f"vary names {name or 'nothing'!r}, in which no entry can vary: each is on a boundary or a reference. "
                "Name fields such as 'emission.means', with values inside their range."
            )
    first = {path: FIRST_SCALE * found[path][1] for path in varies}
    if scales is not None and not (isinstance(scales, Mapping) and scales.keys() <= varies.keys()):
        raise ValueError(f"scales is {scales!r:.80}, but must be a dict with keys among {list(varies)}.")
    for path, given in (scales or {}).items():
        name, mask = f"scales[{path!r}]", varies[path]
        if (values := read_nonnegative(given, name, None)).shape not in ((), mask.shape):
            raise ValueError(f"{name} has shape {values.shape}, but must be a number or {mask.shape}.")
        values = np.broadcast_to(values, mask.shape)
        first[path] = require(values, (values > 0) | ~mask, name, "but must be positive; or leave it out of vary")
    deviations = Deviations.of(model, varies, rules)
    return deviations, deviations.flat(first)


def _read_groups(groups: Native, batch: Batch) -> tuple[tuple[Hashable, ...], np.ndarray | None]:
    """Return the names of the groups, and the number of each sequence's."""
    names, numbers = batch.ids or tuple(range(len(batch))), None
    if groups is not None:
        names, numbers = number_in_order(by_id(groups, batch.ids, "groups"), "groups", "sequence")
        if len(numbers) != len(batch):
            raise ValueError(f"groups has {len(numbers)} entries, but data has {len(batch)} sequences; give one each.")
    return names, numbers


def _step_up(information: np.ndarray, gradient: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return Newton's step, at most `reach` long in any direction, and the definite curvature that gives it."""
    curvatures, directions = np.linalg.eigh(information)
    slopes = gradient @ directions
    curvatures = np.maximum(np.maximum(abs(curvatures), abs(slopes) / reach), 1e-6)
    return directions @ (slopes / curvatures), (directions * curvatures) @ directions.T


def _gains(before: Estimate, after: Estimate) -> bool:
    """The objective jumps where a group passes to another mode, so over a short step its slopes may speak for it."""
    step = after.point - before.point
    is_uphill = abs(step).max() < SHORT and (before.gradient + after.gradient) @ step > 0
    return bool(after.objective > before.objective or is_uphill)


def _ascent(laplace: Laplace, best: Estimate) -> Iterator[tuple[Estimate, float]]:
    """Yield estimates on the way up, each with the gain that is still in sight, until no step gains.

    The curvature is that of a linear mixed model, which BFGS corrects once the steps are short.
    """
    information, reach, is_fresh = laplace.rough_information(best), 1.0, True
    while True:
        step, information = _step_up(information, best.gradient, reach)
        yield best, best.gradient @ step / 2
        for retreats in range(MAX_RETREATS):
            tried = laplace.moved(best, step / 3**retreats)
            if tried is not None and _gains(best, tried):
                break
        else:
            if is_fresh:
                return
            information, is_fresh = laplace.rough_information(best), True
            continue
        step, fall = tried.point - best.point, best.gradient - tried.gradient
        is_fresh = bool(abs(step).max() > SHORT and tried.objective - best.objective > 1)
        best, reach = tried, max(1.0, abs(step).max() * (1 if retreats else 2))
        if is_fresh:
            information = laplace.rough_information(best)
        elif step @ fall > 0:
            expected = information @ step
            information += np.outer(fall, fall) / (step @ fall) - np.outer(expected, expected) / (step @ expected)


@functools.partial(compiled, runs=1)
def _models(population: Population, point: Array, modes: Array) -> tuple[Model, Model]:
    model = population.at(point)
    return model, jax.vmap(population.deviations.applied, (None, 0))(model, modes)


def _rounded(tree: Tree) -> Tree:
    """Return results from float64 in the working precision."""
    return jax.tree.map(
        lambda leaf: to_device(leaf.astype(float_dtype()) if leaf.dtype.kind == "f" else leaf), jax.device_get(tree)
    )


def fit_random_effects(
    model: Model | Fit,
    data: Tree,
    vary: str | Iterable[str],
    groups: Native = None,
    *,
    scales: Mapping[str, ArrayLike] | None = None,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    progress: bool = False,
) -> RandomEffectsFit:
    """Fit a model with random effects: each sequence, or each group of sequences, has its own values of some fields.

    In group g, each entry that varies is

        link(value in group g) = link(population's value) + u_g        with u_g ~ Normal(0, scale^2)

    The link is the logarithm for a positive number, the logit for a probability, and the identity for a real number.
    The population's values and the scales maximise the marginal likelihood, in which Laplace's method integrates out
    each u_g. It cannot be called under `jit`, `vmap` or `grad`.

    `max_steps`, `tol` and `progress` are as for `fit_em`. So are `freeze`, `tie` and `prior`, which apply to the
    population's values.

    Args:
        model: The population's starting values. A `Fit` of all groups together is the best start, and brings its own
            `freeze`, `tie` and `prior`.
        data: N sequences.
        vary: The paths of the fields or entries that differ between groups, such as `("emission.means", "transition")`.
        groups: The group of each sequence, [N]. By default each sequence is its own group. For data that were split by
            ids, a dict or a pandas Series is matched by id.
        scales: The starting scales, by path. With `max_steps=0`, the result holds the likelihood at those.

    >>> import jhmm
    >>> model = jhmm.HMM([1], [[1]], jhmm.emissions.Normal([0], [1]))
    >>> data = jhmm.batch([[-4, -2], [4, 2]])
    >>> fit = jhmm.fit_random_effects(model, data, "emission.means", freeze="emission.scales")
    >>> print(f"{fit.scales['emission.means'][0] ** 2:.2f} {fit.model_of(1).emission.means[0]:.2f}")
    8.50 2.83
    """
    if not is_outermost():
        raise ValueError("fit_random_effects maps over the groups by itself, so call it outside jit, vmap and grad.")
    fitted = read_fitted(model, freeze, tie, prior, max_steps=max_steps, tol=tol, progress=progress)
    plan, start = fitted.plan, with_ties_met(fitted.model, fitted.plan)
    batch = prepare_as_trained(start, data, is_start=True)
    require_observations(batch)
    require_distinct_covariates(start, batch, plan.rules)
    (names, memberships), size = _read_groups(groups, batch), count_observations(batch.packed)
    if len(names) < 2 and plan.max_steps:
        raise ValueError("data is one group, which shows no scale between groups; pass several sequences or groups.")
    start = start.named_after(batch.packed.inputs)
    if isinstance(start, Generative) and plan.max_steps and not isinstance(model, Fit):
        start = warm_start(start, batch, plan)
    deviations, first_scales = _read_deviations(start, batch, plan.rules, read_paths(vary, "vary"), scales)

    with jax.enable_x64():
        laplace = Laplace.of(start, batch, plan.rules, deviations, memberships)
        if (first := laplace.begin(first_scales)) is None:
            require_possible(total_log_likelihood(start, batch.packed), start, batch)
            raise ValueError(NO_MODES)
        ascent, best, gain, least = _ascent(laplace, first), first, np.inf, plan.tol * float(size)

        def advance(_: None) -> tuple[Evaluation, None]:
            nonlocal best, gain
            found = (best, 0.0) if gain < least else next(ascent, None)
            best, gain = found or (best, 0.0 if gain < NEGLIGIBLE_GAIN else np.nan)
            facts = np.nan if np.isnan(gain) else best.objective, best.log_likelihood, False, gain <= max(least, 0)
            return Evaluation(*map(to_device, map(np.asarray, facts))), None

        run = train_on_host(advance, None, size, plan.max_steps, plan.tol, progress=plan.progress)
        population, models = _models(laplace.population, best.point[: laplace.size], best.modes)

    run, models = _rounded((run._replace(point=population), models))
    fit = make_fit(run, start, run.evaluation.log_likelihood, size, plan)
    return RandomEffectsFit(
        **vars(fit.replace(zeros=model.zeros) if isinstance(model, Fit) else fit),
        scales=_rounded(deviations.by_field(np.exp(best.point[laplace.size :]))),
        deviations=_rounded(deviations.by_field(best.modes)),
        models=models,
        groups=names,
        memberships=None if memberships is None else to_device(memberships.astype(np.int32)),
    )
