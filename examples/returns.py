"""Flag the most surprising days in a series of daily returns, given calm and turbulent regimes."""

import argparse

import jax
import numpy as np

import jhmm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="a header, then one return a line")
    returns = np.loadtxt(parser.parse_args().csv, skiprows=1, encoding="utf-8-sig")
    training, calibration, new = np.array_split(returns, 3)

    model = jhmm.fit(jax.random.key(0), jhmm.emissions.Normal, training, num_states=2).model
    threshold = jhmm.anomaly_threshold(model, calibration, false_alarm_rate=0.002)
    surprise = np.asarray(jhmm.surprise(model, new))
    print(f"Volatility by regime: {model.emission.scales}")
    print(f"{np.sum(surprise > threshold)} of {len(new)} new days exceed {threshold:.1f} nats. The most surprising:")
    for day in np.argsort(-surprise)[:5]:
        print(f"day {len(returns) - len(new) + day}: return {new[day]:+.2f}, surprise {surprise[day]:.1f}")


if __name__ == "__main__":
    main()
