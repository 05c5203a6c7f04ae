"""A change of an observer's coordinates or size leaves its predictions unchanged."""

import pytest
import torch

from latentdrift.ops.network import Network
from latentdrift.training.neural.observer import Observer
from latentdrift.training.windows import Windows

INPUT_COUNT, OUTPUT_COUNT = 2, 2


def build_observer(state_count: int, hidden: list[int]) -> Observer:
    point_size = state_count + INPUT_COUNT
    drift, decoder = Network(point_size, hidden, state_count), Network(point_size, hidden, OUTPUT_COUNT)
    levels = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, OUTPUT_COUNT)
    observer = Observer(drift, decoder, levels, 4, [True, False]).double()
    generator = torch.Generator().manual_seed(state_count)
    observer.load_parameter_vector(0.2 * torch.randn(len(observer.flatten_parameters()), generator=generator))
    return observer


@pytest.fixture
def windows() -> Windows:
    outputs, inputs = torch.randn(2, 10, 3, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return Windows(outputs, torch.ones_like(outputs), inputs, torch.ones_like(outputs[..., :1]))


@pytest.mark.parametrize("hidden", [[], [5, 4]])
def test_rotation_changes_states_but_not_predictions(windows, hidden):
    observer = build_observer(3, hidden)
    expected = observer(windows)
    axes = torch.linalg.qr(windows.outputs[:3, :, 0]).Q
    observer.rotate_states(axes)
    rollout = observer(windows)
    torch.testing.assert_close(rollout.errors, expected.errors)
    torch.testing.assert_close(rollout.points[..., :3], expected.points[..., :3] @ axes)


@pytest.mark.parametrize("state_count", [2, 3])
def test_embedding_preserves_predictions(windows, state_count):
    source, target = build_observer(2, [3, 2]), build_observer(state_count, [5, 4])
    target.embed_observer(source)
    torch.testing.assert_close(target(windows).errors, source(windows).errors)
