"""Join the outputs' blocks into one state-space model."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import block_diag

from latentdrift.models.delay import Tap
from latentdrift.models.neural import NeuralModel
from latentdrift.training.neural.assemble import NoiseModel, assemble_model, build_affine_network, inflate_variances
from latentdrift.training.neural.box_jenkins.blocks import OutputBlocks, PathBlock
from latentdrift.training.neural.box_jenkins.joint_noise import JointNoise
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.structure import InputStructure

_PATH_NOISE_FRACTION = 1e-6  # of the sensor noise's variance; it gives a path's states a transition density
_MIN_VARIANCE = 1e-14


@torch.no_grad()
def assemble_blocks(
    outputs: Sequence[OutputBlocks], noise: JointNoise, data: LatentTrainingData
) -> tuple[NeuralModel, LatentTrainingData]:
    """Return the model, and `data` with its taps. The state is that of the paths, and then that of `noise`."""
    paths = [path for output in outputs for path in output.paths]
    data = copy.copy(data)
    data.structure = structure = _replace_taps(data.structure, paths)
    path_states, noise_state_count = np.vstack([path.states for path in paths]), len(noise.A)
    origin, scale = path_states.mean(1), path_states.std(1) + _MIN_VARIANCE

    A = block_diag(*(path.A for path in paths)) - np.eye(len(scale))
    B = np.vstack([np.outer(path.b, [path.tap_weights.get(tap, 0.0) for tap in structure.taps]) for path in paths])
    C = block_diag(*(np.concatenate([path.c for path in output.paths]) for output in outputs))
    D = np.zeros((len(outputs), len(structure.taps)))
    D[:, structure.has_feedthrough] = [output.static_weights[:-1] for output in outputs]
    state_matrix = block_diag(A * scale / scale[:, None], noise.A - np.eye(noise_state_count))
    input_terms = np.pad(np.column_stack([B, A @ origin]) / scale[:, None], ((0, noise_state_count), (0, 0)))
    output_offsets = C @ origin + [output.static_weights[-1] for output in outputs]
    drift = build_affine_network(np.hstack([state_matrix, input_terms]))
    decoder = build_affine_network(np.column_stack([C * scale, noise.C, D, output_offsets]))
    observer = Observer(drift, decoder, torch.from_numpy(data.saturation_levels), 1, structure.has_feedthrough)

    noise_variances, noise_axes = np.linalg.eigh(noise.Q)
    variances = np.append(np.full(len(A), _PATH_NOISE_FRACTION * noise.R.min()), noise_variances).clip(_MIN_VARIANCE)
    axes = block_diag(np.eye(len(A)), noise_axes)
    noise_model = NoiseModel(torch.from_numpy(axes), torch.from_numpy(variances), torch.from_numpy(noise.R), None)
    points = np.pad((path_states.T - origin) / scale, ((0, 0), (0, noise_state_count + len(structure.taps))))
    model = assemble_model(observer, noise_model, torch.from_numpy(points), data)
    noise_prior, noise_states = noise_axes.T @ noise.prior_covariance @ noise_axes, slice(len(A), len(axes))
    model.prior_covariance[noise_states, noise_states] += inflate_variances(torch.from_numpy(noise_prior))
    return model, data


def _replace_taps(structure: InputStructure, paths: Sequence[PathBlock]) -> InputStructure:
    """An input that no path reads keeps one tap."""
    direct_taps = {Tap(index, 0) for index in structure.feedthrough_inputs}
    used_taps = direct_taps.union(*(path.tap_weights for path in paths))
    unused_inputs = {tap.input_index for tap in structure.taps} - {tap.input_index for tap in used_taps}
    taps = sorted(used_taps | {Tap(index, 0) for index in unused_inputs})
    return structure._replace(taps=taps, has_feedthrough=np.array([tap in direct_taps for tap in taps]))
