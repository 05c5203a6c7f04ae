"""Select the input structure whose linear models validate best."""

from collections.abc import Sequence
from dataclasses import replace

from latentdrift import limits
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.linear import OrderSearch, search_orders
from latentdrift.training.neural.loads import LoadChange, append_loads, append_validation_loads
from latentdrift.training.neural.nonlinear import NonlinearFitter
from latentdrift.training.neural.structure import InputStructure, propose_input_structures
from latentdrift.training.stages import StageRunner

_MIN_DELAY_GAIN = 0.03  # of the linear models' best score


def search_structures(
    train: Series, validation: Series, settings: NeuralSettings, runner: StageRunner, changes: Sequence[LoadChange] = ()
) -> tuple[NonlinearFitter, OrderSearch]:
    """Return a fitter, with the detected dead times if they improve the linear models, and those models.

    The load `changes` become the last inputs.
    """
    units = Units.build_from_series(train)
    structures = propose_input_structures(train, validation, settings)
    skipped_row_count = max(structure.max_delay for structure in structures)

    def search_structure(structure: InputStructure, max_order: int) -> tuple[NonlinearFitter, OrderSearch]:
        data = append_loads(LatentTrainingData(train, units, structure, skipped_row_count), changes)
        validation_grid = data.build_grid(append_validation_loads(validation, train, changes))
        fitter = NonlinearFitter(data, data.build_objective(settings, validation_grid), settings, runner)
        return fitter, search_orders(fitter, validation_grid, max_order)

    fitter, search = search_structure(structures[0], limits.LATENT_SIZE)
    for structure in structures[1:]:
        # A delay line replaces learned states, so its model needs no more of them.
        delayed_fitter, delayed_search = search_structure(structure, search.select_order())
        if delayed_search.best_score < search.best_score - _MIN_DELAY_GAIN:
            fitter, search = delayed_fitter, delayed_search
    return replace(fitter, data=fitter.data.replace_series(fitter.data.series)), search
