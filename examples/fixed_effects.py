"""Regress the arrival delay of 2013's New York flights on their departure delay and fixed effects.

Run it as `python -m examples.fixed_effects`. The data is that of `examples.flights`. statsmodels
fits the same model from a formula, as a check.

There is an effect for each carrier, origin, destination and month, and flights with no arrival
delay are left out. The design matrix stores six entries a row. `x.T @ x` becomes a float64
`ComponentMatrix`, whose `solve` gives the coefficients by name, and whose `inv` gives their errors.

These are the classical errors, which take flights to be independent. Flights on one day are not, so
the errors are too small to draw conclusions from.
"""

import argparse
import calendar

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.formula.api as smf

import jaxonehot as joh
from examples.flight_data import load_flights

FACTORS = ["carrier", "origin", "dest", "month"]


def design(flights):
    """The sparse design matrix, and a vector of zeros with a name for each of its columns."""
    parts = [np.ones((len(flights), 1)), flights[["dep_delay"]]]
    names = {"Intercept": 0.0, "dep_delay": 0.0}
    for factor in FACTORS:
        levels = sorted(flights[factor].unique())
        # The first level is the reference, which the intercept stands for.
        parts.append(joh.onehot(flights[factor], levels)[:, 1:])
        names[factor] = dict.fromkeys(levels[1:], 0.0)
    return joh.concatenate(parts, axis=-1), joh.ComponentArray(names)


def least_squares(x, y, names):
    """The coefficients and their standard errors, both by name."""
    gram = joh.ComponentMatrix(x.T @ x, names)
    coefficients = gram.solve(x.T @ y)
    residuals = y - x @ coefficients.data
    variance = residuals @ residuals / (len(y) - names.size)
    return coefficients, (variance * gram.inv()).diagonal().map(jnp.sqrt)


def with_statsmodels(flights):
    """The same two, as Series whose labels are spelled like ours."""
    fit = smf.ols(f"arr_delay ~ dep_delay + {' + '.join(FACTORS)}", flights).fit()
    respell = lambda label: label.replace("[T.", ".").removesuffix("]")
    return fit.params.rename(respell), fit.bse.rename(respell)


@jax.enable_x64()  # The normal equations lose twice the digits that the design itself would.
def main(flights):
    flights = flights.dropna(subset="arr_delay")
    flights = flights.assign(month=[calendar.month_name[month] for month in flights["month"]])
    x, names = design(flights)
    coefficients, errors = least_squares(x, jnp.asarray(flights["arr_delay"].to_numpy()), names)

    print(f"{x.shape[0]:,} flights and {x.shape[1]} coefficients, in minutes of arrival delay.")
    for name in ["dep_delay", "origin.JFK", "origin.LGA", "carrier.UA", "month.July"]:
        print(f"{name:<11} {coefficients[name]:8.4f} ± {errors[name]:.4f}")

    their_coefficients, their_errors = map(names.with_data, with_statsmodels(flights))
    gaps = abs(coefficients - their_coefficients) / their_errors, abs(errors / their_errors - 1)
    worst = [float(jnp.max(gap)) for gap in gaps]
    print(f"Against statsmodels, in standard errors: coefficients differ by {worst[0]:.0e} at most")
    print(f"and their errors by {worst[1]:.0e}.")
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.fixed_effects", description=__doc__)
    parser.add_argument("path", nargs="?", help="the flights; by default, the package's file")
    main(load_flights(parser.parse_args().path))
