"""Select how the inputs act on the plant: after which dead times, and whether on the outputs of their own row."""

from typing import NamedTuple

import numpy as np

from latentdrift import limits
from latentdrift.errors import require
from latentdrift.models.delay import Tap
from latentdrift.ops.causality import Signals, detect_feedback, find_collinear_inputs
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.dead_times import find_first_lags

_MIN_DELAY, _MAX_DELAY = 2, 128  # a learned state represents a shorter dead time
_MAX_COLUMN_COUNT = 1_000  # lagged inputs in the Gram matrix


class InputStructure(NamedTuple):
    taps: list[Tap]  # the delayed inputs that the drift reads
    has_feedthrough: np.ndarray  # [taps], whether the decoder reads each too
    has_feedback: bool
    warnings: list[str]  # one for each cause of unidentifiable effects
    unexcited_inputs: tuple[int, ...] = ()  # the indices of those that feedback alone determines
    delay_ranges: tuple[tuple[int, int], ...] = ()  # [U], the dead times that the settings and the log allow

    @property
    def is_identifiable(self) -> bool:
        return not self.warnings

    @property
    def max_delay(self) -> int:
        return max((tap.delay for tap in self.taps), default=0)

    @property
    def feedthrough_inputs(self) -> list[int]:
        """The indices of the inputs that act on the outputs of their own row."""
        return [
            tap.input_index for tap, flag in zip(self.taps, self.has_feedthrough, strict=True) if flag and not tap.delay
        ]

    def describe_inputs(self, input_names: list[str]) -> str:
        sentences = ["The inputs depend on the outputs."] * self.has_feedback
        for index, name in enumerate(input_names):
            delays = {tap.delay for tap in self.taps if tap.input_index == index}
            first_delays = sorted(delay for delay in delays if delay - 1 not in delays)  # a fraction has two taps
            if len(first_delays) > 1:
                sentences.append(f"{name!r} acts on different outputs after dead times of {first_delays} rows.")
            elif any(first_delays):
                sentences.append(f"{name!r} acts after a {first_delays[0]}-row dead time.")
            if index in self.feedthrough_inputs:
                sentences.append(f"{name!r} has feedthrough.")
        return " ".join(sentences)


def propose_input_structures(train: Series, validation: Series, settings: NeuralSettings) -> list[InputStructure]:
    """Return the structure without detected dead times and, if there are any, the structure with them."""
    names = train.columns.inputs
    requested_delays = _get_requested_delays(settings, names)
    if not names:
        return [InputStructure([], np.zeros(0, bool), False, [])]
    signals = Signals.build_from_series(train)
    feedback = detect_feedback(signals)
    max_delay = min(_MAX_DELAY, signals.typical_length // 8, int(np.median(validation.position)))
    max_delay = min(max_delay, _MAX_COLUMN_COUNT // len(names), limits.LATENT_SIZE // len(names))
    # Under feedback, the correlation of an input with the outputs of its own row is the controller's.
    first_lags = find_first_lags(signals, feedback.is_controlled.astype(int), max_delay)
    warnings = describe_unidentifiable_inputs(names, feedback.is_unexcited, find_collinear_inputs(signals.inputs))
    delay_ranges = tuple((requested_delays.get(name, 0), requested_delays.get(name, max_delay)) for name in names)

    def build_structure(*, uses_detected_delays: bool) -> InputStructure:
        taps = []
        for index, (name, lags) in enumerate(zip(names, first_lags, strict=True)):
            delays = {0}
            if name in requested_delays:
                delays = {requested_delays[name]}
            elif uses_detected_delays and lags and not feedback.is_unexcited[index]:
                delays = {max(lag - 1, 0) for lag in lags} | ({0} if settings.feedthrough is True else set())
            taps += [Tap(index, delay) for delay in sorted(delays)]
        has_feedthrough = np.array([tap.delay == 0 and 0 in first_lags[tap.input_index] for tap in taps])
        if settings.feedthrough != "auto":
            has_feedthrough[:] = settings.feedthrough
        unexcited_inputs = tuple(np.flatnonzero(feedback.is_unexcited).tolist())
        has_feedback = bool(feedback.is_controlled.any())
        return InputStructure(taps, has_feedthrough, has_feedback, warnings, unexcited_inputs, delay_ranges)

    undelayed, delayed = build_structure(uses_detected_delays=False), build_structure(uses_detected_delays=True)
    has_detected_delay = any(tap.delay >= _MIN_DELAY and tap not in undelayed.taps for tap in delayed.taps)
    return [undelayed, delayed] if has_detected_delay else [undelayed]


def describe_unidentifiable_inputs(names: list[str], is_unexcited: np.ndarray, is_collinear: np.ndarray) -> list[str]:
    warnings = [
        f"The effect of the input {names[index]!r} cannot be identified: feedback from the outputs determines it. "
        "Forecasts hold only under the same controller; record a log with set-point changes."
        for index in np.flatnonzero(is_unexcited)
    ]
    if is_collinear.any():
        warnings.append(
            f"The separate effects of the inputs {[names[index] for index in np.flatnonzero(is_collinear)]} cannot "
            "be identified: they are collinear. Record a log in which they change independently."
        )
    return warnings


def _get_requested_delays(settings: NeuralSettings, names: list[str]) -> dict[str, int]:
    if settings.input_delay == "auto":
        return {}
    if isinstance(settings.input_delay, int):
        return dict.fromkeys(names, settings.input_delay)
    delays = {str(name): delay for name, delay in settings.input_delay.items()}
    for name in delays:
        require(name in names, f"model.input_delay names {name!r}, but the inputs are {names}")
    return delays
