"""A model's methods as a step uses them: traced where that is verified to be equivalent, and otherwise called."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from latentdrift.backend import (
    Backend,
    Carry,
    Parameters,
    RandomSource,
    Schedule,
    call_in_torch,
    call_traced,
    compute_value_and_jacobian,
    convert_to_numpy,
    is_traced,
    map_over_parameter_sets,
)
from latentdrift.errors import require
from latentdrift.models.base import StateSpaceModel, build_distribution
from latentdrift.models.constants import InitialConditions, SensorConstants
from latentdrift.models.observations import compute_observation_variance
from latentdrift.models.snapshot import Snapshot
from latentdrift.ops.network import concatenate_inputs

_TEST_POINT_COUNT = 64
_TEST_TOLERANCE = 1000  # machine epsilons
# A step receives these as parameters if the declared ones change them. No attribute has such a name.
SENSOR_PARAMETER_NAMES = "sensor_noise()", "sensor_matrix()"


class ModelCalls:
    def __init__(self, model: StateSpaceModel, reference_state: Tensor, backend_name: str) -> None:
        """`reference_state` [D] has the dtype and device of the step. The model is tested near it."""
        self.model, self.reference_state = model, reference_state.detach().clone()
        self.backend = Backend(backend_name, self.reference_state)
        with torch.no_grad():
            self.sensors = SensorConstants.evaluate_model(model, self.reference_state).simplify_noise()
            self.input_moments = model.input_moments.to(self.reference_state)
        x, u = self.reference_state, self.input_moments[0]
        self._examples = {
            "transition": (x, u, x.new_full((1,), model.dt)),
            "decode": (x, u),
            "observation_variance": (x, u),
            "observation_log_prob": (x, u, x.new_ones(self.sensors.noise.shape[-1])),
        }
        self._is_verified: dict[tuple[str, bool], bool] = {}
        self._call_count = 0
        self._snapshot = self._take_snapshot()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_snapshot": None}

    @property
    def recorded(self) -> bool:
        """Whether the model is pure, and its trace agrees with torch on test points."""
        return self.model.pure and all(self._verify_method(name, False) for name in ("transition", "decode"))

    def is_stale(self) -> bool:
        """Whether a value that was compiled into a step has changed."""
        if isinstance(self._snapshot, Snapshot):
            return not self._snapshot.is_current()
        return self._snapshot is None or self._snapshot != self._take_snapshot()

    @contextmanager
    def ignore_own_changes(self) -> Iterator[None]:
        """What the model's methods change while they run, such as a counter, does not make the step stale."""
        call_count = self._call_count
        yield
        if self._call_count != call_count and isinstance(self._snapshot, Snapshot) and self.is_stale():
            self._snapshot = self._take_snapshot()

    def declare_parameters(self, values: Mapping[str, ArrayLike | Tensor]) -> tuple[Parameters, InitialConditions]:
        """Validate K parameter sets. Return what a scan takes for them, and their initial conditions [1 or K, …]."""
        if not values and not torch.is_grad_enabled():
            return {}, InitialConditions.evaluate_model(self.model, self.reference_state)
        tensors = dict(self.model.named_parameters(remove_duplicate=False)) | dict(
            self.model.named_buffers(remove_duplicate=False)
        )
        tensors.pop("input_moments")
        parameters = {}
        for name, value in values.items():
            require(name in tensors, f"the model has no parameter or buffer {name!r}; it has {', '.join(tensors)}")
            if isinstance(value, list | tuple) and any(isinstance(entry, Tensor) for entry in value):
                value = torch.stack([torch.as_tensor(entry).to(tensors[name]) for entry in value])  # keeps gradients
            parameters[name] = torch.as_tensor(value, dtype=tensors[name].dtype, device=tensors[name].device)
            shape, expected_shape = list(parameters[name].shape), list(tensors[name].shape)
            require(
                shape[1:] == expected_shape and shape[:1] > [0],
                f"the values of {name!r} have shape {shape}; expected [sets] + {expected_shape}",
            )
        set_counts = sorted({len(value) for value in parameters.values()})
        require(len(set_counts) <= 1, f"the parameters have different numbers of sets: {set_counts}")

        def evaluate_constants(constants_class: Any) -> Any:
            evaluate = partial(constants_class.evaluate_model, self.model, self.reference_state)
            return constants_class(*map_over_parameter_sets(partial(self._substitute_parameters, evaluate), parameters))

        sensors, initial_conditions = evaluate_constants(SensorConstants), evaluate_constants(InitialConditions)
        for name, value, own_value in zip(SENSOR_PARAMETER_NAMES, sensors.simplify_noise(), self.sensors, strict=True):
            if value.requires_grad or value.ndim != own_value.ndim or (value != own_value).any():
                parameters[name] = value[:, 0]
        return parameters, initial_conditions

    def call_method(self, name: str, linearise: bool, parameters: Parameters, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Call a method that `_invoke_method` names. With `linearise`, the first result's Jacobian comes second."""
        function, description = partial(self._evaluate_method, name, linearise), f"{type(self.model).__name__}.{name}"
        if not is_traced(*arguments):
            return call_in_torch(function, parameters, arguments, ())
        if not self.model.pure:
            self.backend.report_fallback(f"{type(self.model).__name__} does not set pure = True", logging.INFO)
            return call_in_torch(function, parameters, arguments, self._examples[name])
        try:
            results = call_traced(function, parameters, arguments)
        except Exception as error:  # an error that is not the tracer's is raised again below
            self.backend.report_fallback(f"in {description}, {' '.join(str(error).split())}")
        else:
            if self._verify_method(name, linearise):
                return results
            self.backend.report_fallback(f"the trace of {description} disagrees with torch on test points")
        return call_in_torch(function, parameters, arguments, self._examples[name])

    def _evaluate_method(
        self, name: str, linearise: bool, parameters: Parameters, *arguments: Tensor
    ) -> tuple[Tensor, ...]:
        self._call_count += 1
        if not parameters and not linearise:
            return self._invoke_method(name, *arguments)
        parameters = {key: value for key, value in parameters.items() if key not in SENSOR_PARAMETER_NAMES}
        evaluate = partial(
            map_over_parameter_sets,
            partial(self._substitute_parameters, partial(self._invoke_method, name)),
            parameters,
        )
        if not linearise:
            return evaluate(*arguments)
        x, u, *other_arguments = arguments
        other_results: list[Tensor] = []

        def evaluate_mean(point: Tensor) -> Tensor:
            inputs = point[..., x.shape[-1] :] if name == "transition" else u
            mean, *other_results[:] = evaluate(point[..., : x.shape[-1]].clone(), inputs.clone(), *other_arguments)
            return mean

        return *compute_value_and_jacobian(
            evaluate_mean, concatenate_inputs(x, u) if name == "transition" else x
        ), *other_results

    def _invoke_method(self, name: str, *arguments: Tensor) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...]
        match name:
            case "transition":
                transition = self.model.transition(*arguments)
                results = transition.mean, transition.batched_covariance
            case "decode":
                outputs = self.model.decode(*arguments)
                # With a distribution the mean may be constant, as for stochastic volatility. Its Jacobian is then 0.
                results = (outputs + 0 * arguments[0][..., :1] if self.model.has_observation_distribution else outputs,)
            case "observation_variance":
                results = (compute_observation_variance(self.model, *arguments),)
            case _:
                results = (build_distribution(self.model, *arguments[:2]).log_prob(arguments[2]),)
        dtype = self.backend.dtype
        return tuple([tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in results])

    def _substitute_parameters(self, function: Callable[..., Any], parameters: Parameters, *arguments: Tensor) -> Any:
        """Call `function` while the model holds one parameter set."""
        if not parameters:
            return function(*arguments)
        tensors = {f"model.{name}": value[0] for name, value in parameters.items()}
        return torch.func.functional_call(_FunctionModule(self.model, function), tensors, arguments)

    def _verify_method(self, name: str, linearise: bool) -> bool:
        """A user's code can do what the tracer cannot see, such as draw random numbers or disable autograd."""
        if vars(type(self.model)).get("is_trace_tested"):
            return True
        if (name, linearise) not in self._is_verified:
            function = partial(self._evaluate_method, name, linearise)
            self._is_verified[name, linearise] = _compare_with_torch(function, self._examples[name])
        return self._is_verified[name, linearise]

    @torch.no_grad()
    def _take_snapshot(self) -> Snapshot | list[Any]:
        """The step of an impure model holds only its constants, and its other attributes may change at any call."""
        model = self.model
        if model.pure:
            return Snapshot(model)
        tensors = [*SensorConstants.evaluate_model(model, self.reference_state), model.input_moments]
        return [model.dt, model.input_moments.device, *(convert_to_numpy(tensor).tobytes() for tensor in tensors)]


class _FunctionModule(nn.Module):
    """`torch.func.functional_call` calls only `forward`."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, function


@torch.no_grad()
def _compare_with_torch(function: Callable[..., tuple[Tensor, ...]], examples: Sequence[Tensor]) -> bool:
    """Return whether `function(parameters, x, u, …)` gives the same compiled and eagerly, near the examples."""
    x, u, *other_arguments = (example.expand(2, 1, -1) for example in examples)
    keys = np.arange(2, dtype=np.uint64)
    x = x + (1 + x.abs()) * RandomSource(keys, 0).draw_normal(x.expand(-1, _TEST_POINT_COUNT, -1))
    u = u + (1 + u.abs()) * RandomSource(keys, 1).draw_normal(u)
    arguments = x, u, *other_arguments

    def run_step(parameters: Parameters, carry: Any, *_: Any) -> tuple[Any, tuple[Tensor, ...]]:
        return carry, call_traced(function, parameters, carry)

    scan = Backend("numba", x, logged_levels={logging.WARNING}).create_scan(run_step, _TEST_POINT_COUNT)
    try:
        _, compiled_results = scan.run_steps(
            {}, Carry(arguments), None, Schedule(keys, np.zeros((1, 2), np.int64), np.ones(2, np.int64))
        )
        eager_results = call_in_torch(function, {}, arguments, ())
    except Exception:  # the test points may lie outside the model's domain, and the trace may be impossible
        return False
    tolerance = _TEST_TOLERANCE * torch.finfo(x.dtype).eps
    for compiled, expected in zip(compiled_results, map(convert_to_numpy, eager_results), strict=True):
        is_finite = np.isfinite(expected)  # where torch gives NaN for 0 × ∞, a trace gives 0
        absolute_tolerance = tolerance * np.abs(np.where(is_finite, expected, 0)).mean()
        if not (np.isclose(compiled[0], expected, tolerance, absolute_tolerance) | ~is_finite).all():
            return False
    return True
