"""The controller's state between two rows, and its file."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from latentdrift.backend import Carry, map_leaves
from latentdrift.errors import require
from latentdrift.filters.base import FilterState
from latentdrift.filters.estimate import Estimate
from latentdrift.planning.loss_detection import LossDetector
from latentdrift.planning.optimizer import Plan
from latentdrift.storage.formats import FileFormat, Payload

type Status = Literal["ok", "filter_lost", "no_finite_cost"]


class ControllerState(NamedTuple):
    """A step returns a new state and leaves the old one unchanged."""

    filter_state: FilterState
    plan: Plan
    previous_input: np.ndarray  # [U]
    keys: np.ndarray  # of the planner's random numbers
    row_count: int = 0
    loss_detector: LossDetector = LossDetector()
    status: Status = "ok"  # otherwise the latest step returned the fallback input
    estimate: Estimate | None = None  # the filter's, for the latest row; it is not saved


def create_state_format(first_state: ControllerState, later_carry: Carry) -> FileFormat[ControllerState]:
    """The arguments show the structure of a controller's state, and of its filter's carry after the first row."""
    return FileFormat("controller state", 1, _encode_state, partial(_decode_state, first_state, later_carry))


def _encode_state(state: ControllerState) -> Payload:
    filter_state = state.filter_state
    carry_tensors: list[Tensor] = []
    map_leaves(lambda tensor: carry_tensors.append(tensor.clone()), filter_state.carry.value)
    return {
        "filter": {
            "signature": filter_state.signature,
            "carry": carry_tensors,
            "row_count": filter_state.row_count,
            "keys": filter_state.keys.tolist(),
        },
        "plan": state.plan.inputs,
        "gain": state.plan.gain,
        "recent_updates": state.plan.recent_updates,
        "previous_input": state.previous_input,
        "keys": state.keys.tolist(),
        "row_count": state.row_count,
        **state.loss_detector._asdict(),
        "status": state.status,
    }


def _decode_state(first_state: ControllerState, later_carry: Carry, payload: Payload) -> ControllerState:
    stored_filter, signature = payload["filter"], first_state.filter_state.signature
    require(
        stored_filter["signature"] == signature,
        f"the state is from a {stored_filter['signature']}, but this is a {signature}",
    )
    like, device = first_state.plan.inputs, first_state.filter_state.carry.value.observations.device
    require(
        payload["plan"].shape == like.shape,
        f"its plan has shape {list(payload['plan'].shape)}, but [horizon, inputs] is {list(like.shape)}",
    )
    template = later_carry if stored_filter["row_count"] else first_state.filter_state.carry
    carry_tensors = iter(stored_filter["carry"])
    carry = Carry(map_leaves(lambda _: next(carry_tensors).to(device), template.value))
    return ControllerState(
        FilterState(carry, stored_filter["row_count"], np.array(stored_filter["keys"], np.uint64), signature),
        Plan(payload["plan"], payload["gain"], payload["recent_updates"]),
        payload["previous_input"],
        np.array(payload["keys"], np.uint64),
        payload["row_count"],
        LossDetector(**{name: payload[name] for name in LossDetector._fields if name in payload}),
        payload["status"],
    )
