"""Migrations of the checkpoints of `NeuralModel`."""

from latentdrift.storage.formats import Payload


def migrate_neural_model_v1(payload: Payload) -> None:
    arguments = payload["arguments"]
    arguments["kernel_shrinkage"] = arguments.pop("smoothing")
