"""Remove the bias that a disturbance of several outputs causes under feedback.

The other loops' inputs respond to that disturbance, so they predict it, and a model of one output alone mistakes this
for their effect. Each output therefore also reads the others' past innovations, as in extended least squares.
"""

import numpy as np
from scipy.signal import lfilter

from latentdrift.training.neural.box_jenkins.estimation import OutputEstimator
from latentdrift.training.neural.box_jenkins.parameters import OutputModel
from latentdrift.training.neural.box_jenkins.search import select_model

_LAG_RATES = (0.5, 0.1, 0.02)  # of the first-order lags through which an output reads another's innovations
_ITERATION_COUNT = 2


def refit_with_common_noise(
    estimators: list[OutputEstimator], models: list[OutputModel]
) -> tuple[list[OutputEstimator], list[OutputModel]]:
    """Return the arguments unless the other outputs' innovations lower the total criterion."""
    extended, refitted = estimators, models
    criterion = sum(map(OutputEstimator.compute_criterion, estimators, models, strict=True))
    for _ in range(_ITERATION_COUNT):
        extended = _add_noise_columns(extended, refitted)
        results = [*map(OutputEstimator.fit_model, extended, refitted, strict=True)]
        if sum(result.criterion for result in results) > criterion:
            return estimators, models
        refitted = [result.model for result in results]
    extended = _add_noise_columns(extended, refitted)
    return extended, [select_model(estimator) for estimator in extended]


def _add_noise_columns(estimators: list[OutputEstimator], models: list[OutputModel]) -> list[OutputEstimator]:
    innovations = np.zeros((len(models), len(estimators[0].log.output)))
    for values, estimator, model in zip(innovations, estimators, models, strict=True):
        values[estimator.log.observed_rows] = estimator.log.regress(model).innovations
    lags = np.stack([lfilter([0, rate], [1, rate - 1], innovations) for rate in _LAG_RATES], 1)
    return [
        estimator.replace_log(noise_columns=[*np.concatenate(np.delete(lags, index, 0))])
        for index, estimator in enumerate(estimators)
    ]
