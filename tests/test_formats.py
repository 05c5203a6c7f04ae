"""Saving and loading: whatever saves must load, as the same class."""

import datetime
import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import latentdrift as ld
from latentdrift.recursive.design import decode_design, encode_design
from latentdrift.storage.migrations import migrate_checkpoint_v1

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
SERIES = ld.Series.from_arrays(np.arange(5.0))


class ConfigurableModel(ld.StateSpaceModel):
    def __init__(self, option=None):
        super().__init__()
        self.option = option
        self.gain = torch.nn.Parameter(torch.rand(1))

    @property
    def arguments(self):
        return {"option": self.option}

    def transition(self, x, u, dt):
        return ld.Gaussian(self.gain * x, torch.ones_like(self.gain))

    def decode(self, x, u):
        return x

    def sensor_noise(self):
        return torch.ones_like(self.gain)

    def prior(self):
        return ld.Gaussian(torch.zeros_like(self.gain), torch.ones_like(self.gain))


def save_model(model, path):
    ld.Checkpoint.trained_on(model, SERIES, latent=True).save(path)


@pytest.fixture
def define_class(monkeypatch):
    """Define a model class in a module, as if the module had been imported."""

    def define(module_name, class_name):
        model_class = type(class_name, (ConfigurableModel,), {"__module__": module_name})
        if module_name not in sys.modules:
            monkeypatch.setitem(sys.modules, module_name, ModuleType(module_name))
        monkeypatch.setattr(sys.modules[module_name], class_name, model_class, raising=False)
        return model_class

    return define


@pytest.fixture(scope="module")
def recursive_model():
    return ld.Checkpoint.load(VERSION_1 / "trackers" / "encoder_window.ckpt").model


def rewrite_file(path, **changes):
    torch.save(torch.load(path, weights_only=True) | changes, path)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float64(0.5), 0.5),
        (np.float32(0.5), 0.5),
        (np.int64(3), 3),
        (np.True_, True),
        (np.str_("tanh"), "tanh"),
        (Path("logs/a.csv"), Path("logs/a.csv")),
        ((np.int32(1), [np.float64(2)]), (1, [2.0])),
        ({np.int64(1): {np.str_("a")}}, {1: {"a"}}),
        (frozendict(sizes=range(2)), {"sizes": [0, 1]}),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.arange(6.0).reshape(2, 3)[::-1], np.array([[3.0, 4, 5], [0, 1, 2]])),
        (np.array([1, 2], ">i4"), np.array([1, 2], np.int32)),
        (torch.nn.Parameter(torch.ones(2).double()), torch.nn.Parameter(torch.ones(2).double())),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arguments_and_settings_load_as_saved(value, expected, tmp_path):
    ld.Checkpoint.trained_on(ConfigurableModel(value), SERIES, latent=True, settings={"key": value}).save(
        tmp_path / "model.ckpt"
    )
    checkpoint = ld.Checkpoint.load(tmp_path)
    assert repr(checkpoint.model.option) == repr(checkpoint.settings["key"]) == repr(expected)


def test_numpy_scalars_in_built_in_models_notes_and_estimator_settings_load(recursive_model, tmp_path):
    path = tmp_path / "file"
    save_model(ld.LinearModel(A=0.9, C=1, Q=1, R=1, x0_mean=0, x0_cov=1, dt=np.float64(0.5)), path)
    assert ld.Checkpoint.load(path).model.dt == 0.5
    ld.RecursiveEstimator(np.int64(2), gamma=np.float64(0.99)).save(path)
    assert ld.RecursiveEstimator.load(path).settings.gamma == 0.99
    stream = ld.Stream(recursive_model, np.float64(0.01))
    stream.notes["rows"] = np.arange(3)
    stream.save(path)
    assert_array_equal(ld.Stream.load(path, recursive_model).notes["rows"], np.arange(3), strict=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, np.tanh], r"arguments\['option'\]\[1\] has the unsupported type ufunc"),
        (datetime.date(2024, 1, 5), "unsupported type date"),
        (np.datetime64("2024-01-05T00:00:00.000000000"), "unsupported type datetime64"),
        (np.ma.masked_invalid([np.nan]), "unsupported type MaskedArray"),
        ({Path("a"): 1}, "use strings or numbers as keys"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_value_is_rejected_and_existing_file_is_kept(value, message, tmp_path):
    path = tmp_path / "model.ckpt"
    save_model(ConfigurableModel("previous"), path)
    with pytest.raises(ld.LatentDriftError, match=f"was not saved: .*{message}"):
        save_model(ConfigurableModel(value), path)
    assert ld.Checkpoint.load(path).model.option == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_model_that_its_arguments_cannot_rebuild_is_rejected(tmp_path):
    class IncompleteModel(ConfigurableModel):
        def __init__(self, size, option=None):
            super().__init__(option)

    extended_model = ConfigurableModel()
    extended_model.register_buffer("extra", torch.ones(1))
    for model, cause in ((IncompleteModel(3), "'size'"), (extended_model, '"extra"')):
        with pytest.raises(ld.LatentDriftError, match=f"was not saved, since it could not be loaded.*{cause}"):
            save_model(model, tmp_path / "model.ckpt")
    assert not list(tmp_path.iterdir())


def test_saving_leaves_global_random_state_unchanged(tmp_path):
    model = ConfigurableModel()
    expected = torch.get_rng_state()
    save_model(model, tmp_path / "model.ckpt")
    assert torch.equal(torch.get_rng_state(), expected)


def test_later_version_and_incomplete_file_are_rejected(recursive_model, tmp_path):
    path = tmp_path / "file"
    for save, load in (
        (lambda path: save_model(ConfigurableModel(), path), ld.Checkpoint.load),
        (ld.Stream(recursive_model).save, lambda path: ld.Stream.load(path, recursive_model)),
        (ld.RecursiveEstimator(1).save, ld.RecursiveEstimator.load),
    ):
        save(path)
        payload = torch.load(path, weights_only=True)
        rewrite_file(path, format_version=payload["format_version"] + 1)
        with pytest.raises(ld.LatentDriftError, match=r"has format version \d+, but .*upgrade latentdrift"):
            load(path)
        torch.save({"format": payload["format"], "format_version": 1}, path)
        with pytest.raises(ld.LatentDriftError, match="cannot be loaded: KeyError"):
            load(path)


def test_classes_of_one_name_are_distinguished(define_class, tmp_path):
    model_classes = [define_class(name, "LinearModel") for name in ("plant_a", "plant_b")]
    models = [model_class() for model_class in model_classes]
    for model in (*models, ld.LinearModel(A=0.9, C=1, Q=1, R=1, x0_mean=0, x0_cov=1)):
        save_model(model, tmp_path / "model.ckpt")
        assert type(ld.Checkpoint.load(tmp_path).model) is type(model)

    path = VERSION_1 / "models" / "linear.ckpt"  # version 1 has no module name
    with pytest.raises(ld.LatentDriftError, match=r"could be latentdrift\.LinearModel or plant_a\.LinearModel or"):
        ld.Checkpoint.load(path)
    assert type(ld.Checkpoint.load(path, ld.LinearModel).model) is ld.LinearModel


def test_class_from_another_module_is_not_substituted(define_class, tmp_path):
    path, model_class = tmp_path / "model.ckpt", define_class("plant_a", "Boiler")
    save_model(model_class(), path)
    rewrite_file(path, model={"module": "plant_b", "name": "Boiler"})
    with pytest.raises(ld.LatentDriftError, match=r"holds a plant_b\.Boiler, which is not imported"):
        ld.Checkpoint.load(path)
    assert type(ld.Checkpoint.load(path, model_class).model) is model_class


def test_class_saved_by_script_loads_from_its_module_after_redefinition(define_class, tmp_path):
    path, previous_model = tmp_path / "model.ckpt", define_class("train_script", "Kiln")()
    save_model(previous_model, path)
    rewrite_file(path, model={"module": "__main__", "name": "Kiln"})
    current_class = define_class("train_script", "Kiln")
    assert type(ld.Checkpoint.load(path).model) is current_class


def test_stream_rejects_another_model_or_other_settings(recursive_model):
    state_path = VERSION_1 / "trackers" / "encoder_window.state"
    with pytest.raises(ld.LatentDriftError, match="belongs to another model"):
        ld.Stream.load(state_path, ld.Checkpoint.load(VERSION_1 / "recursive.ckpt").model)
    model = ld.Checkpoint.load(state_path.with_suffix(".ckpt")).model
    for group, changes in (("estimator", {"interval": 10}), ("alarm", {"hold_rows": 10}), ("gate", {"threshold": 3})):
        design = recursive_model.design
        model.design = replace(design, **{group: replace(getattr(design, group), **changes)})
        with pytest.raises(ld.LatentDriftError, match=f"saved with other {group} settings"):
            ld.Stream.load(state_path, model)


def test_every_design_setting_is_stored_and_migrated(recursive_model):
    """A setting that the migration omitted would follow later changes to its default."""
    payload = torch.load(VERSION_1 / "trackers" / "encoder_window.ckpt", weights_only=True)
    design = recursive_model.design
    assert encode_design(design) == asdict(design) == migrate_checkpoint_v1(payload)["arguments"]["design"]
    assert decode_design(encode_design(design)) == design
