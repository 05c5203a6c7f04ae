"""Run a step over many rows of many trajectories, on the backend that the user selected."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from latentdrift.backend.cpu.executor import NumbaExecutor
from latentdrift.backend.eager import EagerExecutor
from latentdrift.backend.interface import Carry, Executor, Schedule
from latentdrift.backend.ir import IRGraph, TracingError
from latentdrift.backend.program import Step, trace_step
from latentdrift.backend.symbolic import Parameters
from latentdrift.backend.trees import map_leaves
from latentdrift.errors import require, require_choice
lazy from latentdrift.backend.gpu.executor import TritonExecutor

log = logging.getLogger(__name__)

BACKEND_NAMES = ("auto", "numba", "triton", "eager")


class Backend:
    """A backend for one dtype and device. It logs one fallback to a slower path at each log level."""

    def __init__(self, name: str, like: Tensor, logged_levels: set[int] | None = None) -> None:
        """At the `logged_levels`, no further fallback is logged."""
        require_choice("backend", name, BACKEND_NAMES)
        require(name != "triton" or find_spec("triton"), "backend is triton, but the triton package is not installed")
        self.dtype, self.device = like.dtype, like.device
        self.logged_levels = logged_levels or set()
        if name == "auto":
            name = "numba" if like.is_cpu else "triton" if like.is_cuda and find_spec("triton") else "eager"
        self.name = name

    def create_scan(self, step: Step, particle_count: int) -> Scan:
        return Scan(step, particle_count, self)

    def report_fallback(self, reason: str, level: int = logging.WARNING) -> None:
        if level not in self.logged_levels:
            self.logged_levels.add(level)
            log.log(level, "backend=%s falls back to torch, which is slower: %s", self.name, reason)


class Scan:
    """Compiles its step at the first run, for that run's shapes. Only B and T may differ in later runs.

    A step must not modify its arguments. If it changes the structure or shapes of the carry, T must be 1.
    """

    def __init__(self, step: Step, particle_count: int, backend: Backend) -> None:
        self.step, self.particle_count, self.backend = step, particle_count, backend
        self._eager_executor = EagerExecutor(step, backend.dtype, backend.device)
        self.executor: Executor | None = self._eager_executor if backend.name == "eager" else None

    def run_steps(
        self, parameters: Parameters, carry: Carry, inputs: Any, schedule: Schedule, *, reverse: bool = False
    ) -> tuple[Carry, Any]:
        """Return the last carry and the outputs, from `inputs` that are a tree of arrays [T, B, 1 or N, …].

        With `reverse`, the steps run from the last to the first, and the outputs keep the order of the inputs.
        In grad mode the step runs eagerly, and the results are differentiable.
        """
        if not torch.is_grad_enabled():
            try:
                if self.executor is None:
                    self.executor = self._compile(parameters, carry, inputs)
                return self.executor.run_steps(parameters, carry, inputs, schedule, reverse)
            except TracingError as error:
                self.backend.report_fallback(str(error))
                self.executor = self._eager_executor
        return self._eager_executor.run_steps(parameters, carry, inputs, schedule, reverse)

    def _compile(self, parameters: Parameters, carry: Carry, inputs: Any) -> Executor:
        graph = IRGraph(self.particle_count, self.backend.dtype, self.backend.device)
        first_inputs = map_leaves(lambda values: values[0], inputs)
        traced_step = trace_step(self.step, graph, parameters, carry.value, first_inputs)
        return TritonExecutor(traced_step) if self.backend.name == "triton" else NumbaExecutor(traced_step)
