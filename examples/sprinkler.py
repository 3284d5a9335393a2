"""A small dynamic Bayesian network: learn it from wet grass and a light meter, and infer when the sprinkler ran."""

import jax
import numpy as np

import jhmm
from jhmm import emissions


def main() -> None:
    truth = jhmm.DBN(
        tables={
            "cloudy": [[0.8, 0.2], [0.3, 0.7]],
            "rain": [[[0.98, 0.02], [0.5, 0.5]], [[0.9, 0.1], [0.2, 0.8]]],  # by yesterday's rain, then the clouds
            "sprinkler": [[0.5, 0.5], [0.9, 0.1]],
        },
        emissions={
            "light": emissions.Normal([8, 3], [1.5, 1.5]),
            "moisture": emissions.Normal([0, 2, 5, 7], [0.6] * 4),
        },
        parents={"rain": ["cloudy"], "sprinkler": ["cloudy"], "light": ["cloudy"], "moisture": ["rain", "sprinkler"]},
        previous={"cloudy": ["cloudy"], "rain": ["rain"]},
        initials={"cloudy": [0.6, 0.4], "rain": [[0.95, 0.05], [0.4, 0.6]]},
    )
    days = jhmm.sample(jax.random.key(0), truth, 2000)

    # Forget every table, and learn them again. The sensors are calibrated.
    blank = truth.replace(tables=jax.tree.map(lambda table: np.full(table.shape, 0.5), truth.tables))
    model = jhmm.fit_em(blank, days.observations, freeze=("initials", "emissions")).model
    clear, cloudy = model.tables["sprinkler"][:, 1]
    print(f"Chance of sprinkling: clear {clear:.2f}, cloudy {cloudy:.2f}")
    ran = jhmm.smooth(model, days.observations).marginals["sprinkler"][:, 1] > 0.5
    print(f"Share of days inferred rightly: {np.mean(ran == days.states['sprinkler']):.3f}")


if __name__ == "__main__":
    main()
