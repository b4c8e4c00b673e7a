"""The response distributions, each as a function of the linear predictor `eta`.

`trials` is 1 outside the binomial family.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._data.model_columns import FamilyName

FAMILIES = ("binomial", "poisson", "quasipoisson", "negative_binomial", "gaussian")
LOG_LINK_FAMILIES = ("poisson", "quasipoisson", "negative_binomial")

MAX_LINEAR_PREDICTOR = 300.0
# Above this value of 1 / alpha, differences of gamma functions cancel: use Stirling's series.
STIRLING_THRESHOLD = 2_000


class Family(ABC):
    @abstractmethod
    def compute_mean(self, eta: Array) -> Array:
        """Return the mean of one trial."""

    @abstractmethod
    def compute_mean_derivative(self, eta: Array) -> Array:
        """Return the derivative of the mean with respect to `eta`."""

    def compute_variance(self, eta: Array) -> Array:
        return self.compute_mean_derivative(eta)

    def compute_expected_information(self, eta: Array, observed_information: Array) -> Array:
        """Return the expectation of `observed_information`: itself, under a canonical link."""
        return observed_information

    @abstractmethod
    def compute_likelihood_terms(
        self, eta: Array, y: Array, trials: Array
    ) -> tuple[Array, Array, Array]:
        """Return each row's log-likelihood less its constant, score and observed information."""

    @abstractmethod
    def compute_likelihood_constant(self, y: Array, trials: Array) -> Array: ...

    @abstractmethod
    def compute_deviance(self, eta: Array, y: Array, trials: Array) -> Array: ...


class Binomial(Family):
    def compute_mean(self, eta: Array) -> Array:
        return np.asarray(special.expit(eta))

    def compute_mean_derivative(self, eta: Array) -> Array:
        return np.asarray(self.compute_mean(eta) * self.compute_mean(-eta))

    def compute_likelihood_terms(
        self, eta: Array, y: Array, trials: Array
    ) -> tuple[Array, Array, Array]:
        eta = np.minimum(eta, MAX_LINEAR_PREDICTOR)
        odds = np.exp(eta)
        denominator = odds + 1
        mean = odds / denominator
        mean *= trials
        return y * eta - trials * np.log(denominator), y - mean, mean / denominator

    def compute_likelihood_constant(self, y: Array, trials: Array) -> Array:
        return np.asarray(-np.log1p(trials) - special.betaln(y + 1, trials - y + 1))

    def compute_deviance(self, eta: Array, y: Array, trials: Array) -> Array:
        saturated = (
            special.xlogy(y, y)
            + special.xlogy(trials - y, trials - y)
            - special.xlogy(trials, trials)
        )
        successes = _multiply_counts(y, special.log_expit(eta))
        failures = _multiply_counts(trials - y, special.log_expit(-eta))
        return np.asarray(2 * (saturated - successes - failures))


class Poisson(Family):
    def compute_mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(np.minimum(eta, MAX_LINEAR_PREDICTOR)))

    def compute_mean_derivative(self, eta: Array) -> Array:
        return self.compute_mean(eta)

    def compute_likelihood_terms(
        self, eta: Array, y: Array, trials: Array
    ) -> tuple[Array, Array, Array]:
        mean = np.exp(eta)
        return y * eta - mean, y - mean, mean

    def compute_likelihood_constant(self, y: Array, trials: Array) -> Array:
        return np.asarray(-special.gammaln(y + 1))

    def compute_deviance(self, eta: Array, y: Array, trials: Array) -> Array:
        log_ratio = special.xlogy(y, y) - _multiply_counts(y, eta)
        return np.asarray(2 * (log_ratio - y + self.compute_mean(eta)))


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Counts with variance `mean + alpha * mean**2`."""

    alpha: float

    def compute_variance(self, eta: Array) -> Array:
        mean = self.compute_mean(eta)
        return np.asarray(mean + self.alpha * mean**2)

    def compute_expected_information(self, eta: Array, observed_information: Array) -> Array:
        mean = self.compute_mean(eta)
        return np.asarray(mean / (1 + self.alpha * mean))

    def compute_likelihood_terms(
        self, eta: Array, y: Array, trials: Array
    ) -> tuple[Array, Array, Array]:
        mean = np.exp(eta)
        overdispersion = self.alpha * mean
        value = y * eta - (y + 1 / self.alpha) * np.log1p(overdispersion)
        inverse_inflation = 1 / (1 + overdispersion)
        return (
            value,
            (y - mean) * inverse_inflation,
            mean * inverse_inflation * (1 + self.alpha * y) * inverse_inflation,
        )

    def compute_likelihood_constant(self, y: Array, trials: Array) -> Array:
        return np.asarray(
            self._compute_gamma_differences(y)[0] + super().compute_likelihood_constant(y, trials)
        )

    def compute_deviance(self, eta: Array, y: Array, trials: Array) -> Array:
        ratio = np.log1p(self.alpha * y) - np.log1p(self.alpha * self.compute_mean(eta))
        log_ratio = special.xlogy(y, y) - _multiply_counts(y, eta)
        return np.asarray(2 * (log_ratio - (y + 1 / self.alpha) * ratio))

    def compute_alpha_terms(self, eta: Array, y: Array) -> tuple[Array, Array, Array, Array]:
        """Return each row's terms in log(alpha).

        These are the part of the log-likelihood that `compute_likelihood_terms` omits, the score,
        the information, and the cross-information with `eta`.
        """
        size, mean = 1 / self.alpha, np.exp(eta)
        log_rising_factorial, digamma_difference, trigamma_difference = (
            self._compute_gamma_differences(y)
        )
        scaled_residual = (y - mean) / (size + mean)
        score = size * (np.log1p(self.alpha * mean) + scaled_residual - digamma_difference)
        curvature = (
            trigamma_difference + mean / (size * (size + mean)) + scaled_residual / (size + mean)
        )
        return (
            log_rising_factorial,
            score,
            score - size**2 * curvature,
            size * scaled_residual * mean / (size + mean),
        )

    def _compute_gamma_differences(self, y: Array) -> Array:
        """With s = 1 / alpha: log Γ(y + s) / (Γ(s) s^y), ψ(y + s) − ψ(s), and the same of ψ'."""
        counts, count_indices = np.unique(y, return_inverse=True)
        size = 1 / self.alpha
        shifted_size = counts + size
        if size < STIRLING_THRESHOLD:
            table = [
                special.gammaln(shifted_size) - special.gammaln(size) - counts * np.log(size),
                special.digamma(shifted_size) - special.digamma(size),
                special.zeta(2, shifted_size) - special.zeta(2, size),
            ]
        else:
            log_ratio, reciprocal_difference = (
                np.log1p(counts / size),
                counts / (size * shifted_size),
            )
            squared_reciprocal_difference = reciprocal_difference * (1 / size + 1 / shifted_size)
            table = [
                (shifted_size - 0.5) * log_ratio - counts - reciprocal_difference / 12,
                log_ratio + reciprocal_difference / 2 + squared_reciprocal_difference / 12,
                -reciprocal_difference
                - squared_reciprocal_difference / 2
                - (size**-3 - shifted_size**-3) / 6,
            ]
        return np.asarray(np.array(table)[:, count_indices])


class Gaussian(Family):
    """The normal distribution with variance 1. The fit estimates the scale separately."""

    def compute_mean(self, eta: Array) -> Array:
        return eta

    def compute_mean_derivative(self, eta: Array) -> Array:
        return np.ones_like(eta)

    def compute_likelihood_terms(
        self, eta: Array, y: Array, trials: Array
    ) -> tuple[Array, Array, Array]:
        residual = y - eta
        return residual * residual * -0.5, residual, self.compute_mean_derivative(eta)

    def compute_likelihood_constant(self, y: Array, trials: Array) -> Array:
        return np.zeros_like(y)

    def compute_deviance(self, eta: Array, y: Array, trials: Array) -> Array:
        return np.asarray((y - eta) ** 2)


def _multiply_counts(counts: Array, logarithms: Array) -> Array:
    """Return the product, taking 0 · log 0 as 0."""
    return np.asarray(counts * np.where(counts > 0, logarithms, 0))


def create_family(name: FamilyName, alpha: float = 0.0) -> Family:
    if name == "binomial":
        return Binomial()
    if name == "gaussian":
        return Gaussian()
    return NegativeBinomial(alpha) if alpha > 0 else Poisson()
