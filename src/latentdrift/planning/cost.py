"""Call the user's costs: traced into the rollout while the trace agrees with torch, and otherwise in torch."""

import inspect

import torch
from torch import Tensor

from latentdrift.backend import Backend, Parameters, call_in_torch, call_traced, convert_to_numpy, is_traced
from latentdrift.errors import LatentDriftError, require
from latentdrift.planning.kernels import count_mismatches
from latentdrift.planning.problem import CostFunction

_CHECK_TOLERANCE = 1000  # machine epsilons


class RunningCost:
    def __init__(self, compute_cost: CostFunction, backend: Backend, reference_state: Tensor) -> None:
        self._compute_cost, self._backend, self._reference_state = compute_cost, backend, reference_state
        self._tolerance = _CHECK_TOLERANCE * torch.finfo(reference_state.dtype).eps
        self.is_traced = True

    def __call__(self, *arguments: Tensor) -> Tensor:
        def compute_cost(_: Parameters, *values: Tensor) -> tuple[Tensor]:
            return (call_cost(self._compute_cost, *values)[..., None],)

        if self.is_traced and is_traced(*arguments):
            try:
                return call_traced(compute_cost, {}, arguments)[0]
            except Exception as error:  # an error that is not the tracer's is raised again below
                self._backend.report_fallback(f"in the cost, {' '.join(str(error).split())}")
        self.is_traced, x = False, self._reference_state
        examples = [x, *(x.new_ones(argument.shape[-1]) for argument in arguments[1:])]
        return call_in_torch(compute_cost, {}, arguments, examples)[0]

    def verify_trace(self, traced_costs: Tensor, *arguments: Tensor) -> bool:
        """Return whether torch gives `traced_costs` too, since a cost may read variables that have changed."""
        expected_costs = convert_to_numpy(call_cost(self._compute_cost, *arguments)).ravel()
        # Rounding may put one candidate on the other side of a discontinuity.
        self.is_traced = count_mismatches(expected_costs, convert_to_numpy(traced_costs).ravel(), self._tolerance) <= 1
        if not self.is_traced:
            self._backend.report_fallback(
                "the cost differs from its trace; pass the values that change to step(), as `setpoint`"
            )
        return self.is_traced


def call_cost(compute_cost: CostFunction, states: Tensor, *arguments: Tensor) -> Tensor:
    """Return [B, N]."""
    cost = compute_cost(states, *arguments)
    expected_shape = states.shape[:2]
    if not isinstance(cost, Tensor) or cost.shape != expected_shape:
        found = f"shape {list(cost.shape)}" if isinstance(cost, Tensor) else f"a {type(cost).__name__}"
        raise LatentDriftError(
            f"the cost returned {found} for x of shape {list(states.shape)}; expected {list(expected_shape)}"
        )
    return cost if cost.dtype is states.dtype else cost.to(states.dtype)


def require_arguments(name: str, function: CostFunction, argument_names: list[str], has_setpoint: bool) -> None:
    """Check that `function` can be called with that many positional arguments, and with `setpoint` if there is one."""
    require(callable(function), f"{name} is {function!r}; expected a function")
    argument_names = argument_names + ["setpoint"] * has_setpoint
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # a builtin may have no signature
        return
    try:
        signature.bind(*argument_names)
    except TypeError:
        raise LatentDriftError(
            f"{name} takes ({', '.join(signature.parameters)}), but it is called with ({', '.join(argument_names)}), "
            f"since step() received {'a' if has_setpoint else 'no'} setpoint"
        ) from None
