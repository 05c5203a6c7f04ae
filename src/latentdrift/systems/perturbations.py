"""Errors in a plant's drift that its model lacks."""

import torch
from torch import Tensor

from latentdrift.backend import compute_value_and_jacobian
from latentdrift.errors import require, require_choice
from latentdrift.ops.linalg import matvec
from latentdrift.settings.studies import PERTURBATION_KINDS
from latentdrift.systems.base import System


class Perturbations:
    """One drift error δf for each trajectory. Equal seeds give equal sizes and random numbers, whatever the kind.

    | Kind | δf |
    |---|---|
    | `constant` | a random direction |
    | `normal`, `tangent` | that direction, projected along or across the rows of H at the current state |
    | `state` | a random linear function of the state |
    | `parameter` | the effect of changing the system's main parameter, up or down |
    | `step`, `ramp` | `constant`, starting at the onset or growing until it |
    """

    def __init__(
        self, system: System, kind: str, sizes: Tensor, repeats: int, onset_row: float, generator: torch.Generator
    ) -> None:
        """`sizes` are root mean square norms of δf; each serves `repeats` consecutive trajectories."""
        require_choice("the kind of perturbation", kind, PERTURBATION_KINDS)
        require(
            kind != "tangent" or len(set(system.observed)) < system.size,
            "no direction is tangent when every coordinate is observed",
        )
        require(kind != "parameter" or system.parameter, f"{type(system).__name__} names no parameter to perturb")
        self.system, self.kind, self.onset_row = system, kind, onset_row

        def draw_normal(*shape: int) -> Tensor:
            return torch.randn(len(sizes), *shape, generator=generator, dtype=torch.float64).repeat_interleave(
                repeats, 0
            )[None]

        self.sizes = sizes.double().repeat_interleave(repeats)[None, :, None] * (kind != "none")
        self.directions, matrices = draw_normal(system.size), draw_normal(system.size, system.size)
        points = system.attractor
        if kind == "state":
            self.centre, covariance = points.mean(0), points.T.cov().reshape(system.size, -1)
            self.matrices = matrices / (matrices @ covariance * matrices).sum((-2, -1), keepdim=True).sqrt()
        if kind == "parameter":
            name = str(system.parameter)
            self.perturbed_system = type(system)(**system.arguments | {name: system.arguments[name] + 1})
            self.unit_effect = (
                (self.perturbed_system.drift(points) - system.drift(points)).square().sum(-1).mean().sqrt()
            )

    def __call__(self, x: Tensor, row: int) -> Tensor:
        """δf at the states x [1, trajectories, D]."""
        if self.kind == "state":
            return self.sizes * matvec(self.matrices, x - self.centre)
        if self.kind == "parameter":
            return (
                self.sizes
                * self.directions[..., :1].sign()
                * (self.perturbed_system.drift(x) - self.system.drift(x))
                / self.unit_effect
            )
        directions = self.directions
        if self.kind in ("normal", "tangent"):
            H = compute_sensor_jacobian(self.system, x)
            normal_part = (torch.linalg.pinv(H) @ H @ directions[..., None])[..., 0]
            directions = normal_part if self.kind == "normal" else directions - normal_part
        strength = {"step": float(row >= self.onset_row), "ramp": min(1, row / max(self.onset_row, 1))}.get(
            self.kind, 1.0
        )
        return strength * self.sizes * directions / directions.norm(dim=-1, keepdim=True)


@torch.no_grad()
def compute_sensor_jacobian(system: System, x: Tensor) -> Tensor:
    matrix = system.sensor_matrix()
    return (
        compute_value_and_jacobian(lambda points: system.decode(points, x[..., :0]), x)[1]
        if matrix is None
        else matrix[None, None]
    )
