"""Migrate the resume directory of a job that version 1 interrupted, by recomputing the job's version-1 fingerprint."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from latentdrift.cli.config import CONF
from latentdrift.cli.schemas import SCHEMA_FACTORY
from latentdrift.storage.run_directory import RunDirectory, hash_file

log = logging.getLogger(__name__)

_VERSION_1_RELEASE = "0.1.0"

# The fields that each settings class declared in version 1, for the tasks that train. Never add a field.
_VERSION_1_FIELDS = {
    "JobSettings": "seed ckpt_path device precision threads objective",
    "TrainerSettings": "max_epochs max_steps patience learning_rate batch_size refit resume accelerator "
    "enable_progress_bar",
    "EstimatorSettings": "gamma interval c threshold keep ridge epsilon unshrink",
    "NeuralSettings": "hidden decoder_hidden activation integrator diffusion process_noise latent_size lags horizon "
    "members",
    "RecursiveSettings": "features lags hidden horizon noise rank_rule predict_from transition update_every",
    "FileSettings": "path val_path test_path outputs inputs states time dt group rows missing date_order decimal "
    "header sheet",
    "SimulationSettings": "trajectories steps observe_every prior_std",
    "SystemSettings": "dt process_noise sensor_noise observed sensor scale x0_mean x0_variance",
    "Lorenz96Settings": "size forcing",
    "Lorenz63Settings": "sigma rho beta",
    "SwitchedSettings": "sensors state_std noise_std degraded_std degraded change_at plant_seed",
    "SwitchedLinearSettings": "size controls",
    "SwitchedLorenzSettings": "dt process_noise sigma_after rho_after",
    "FilterSettings": "gate recovery particles",
    "EnsembleSettings": "inflation",
    "ParticleSettings": "resample_below jitter smoothing",
    "ProjectionSettings": "rate jacobian_at tau",
    "ConsistentSettings": "covariance inflation",
    "AdaptiveSettings": "offset_variance forgetting",
    "CompareSettings": "filters warmup",
    "PerturbSettings": "filters kinds perturbations repeats min_size max_size onset warmup lost_mse",
    "PerturbationStudySettings": "confidence paired_size suppression margin agreement_particles agreement_inflation "
    "particle_counts",
    "SwitchingStudySettings": "systems models seeds settling confidence rank_share gammas adaptation_runs "
    "adaptation_tolerance radii stability_runs stability_share",
}


def migrate_resume_directory(
    directory: RunDirectory, resume_directory: Path, input_files: list[Path], code_digests: dict[str, str]
) -> None:
    """Rename this job's version-1 resume directory to `resume_directory`. Any other one is left unchanged."""
    source_paths = directory.list_version_1_resume_directories()
    if not source_paths or resume_directory.exists():
        return
    config = _compose_version_1_config()
    fingerprint = "" if config is None else _compute_version_1_fingerprint(config, input_files)
    source_path = next((path for path in source_paths if fingerprint.startswith(path.name)), None)
    if source_path is None:
        log.info("Not resuming from %s: the settings or input files differ", ", ".join(map(str, source_paths)))
    elif user_code := sorted(code_digests.keys() - {"package latentdrift"}):
        log.warning(
            "Not resuming from %s: latentdrift %s stored no digest of %s. "
            "If that code is unchanged, interrupt this job, replace %s with that directory, and repeat the command",
            source_path,
            _VERSION_1_RELEASE,
            ", ".join(user_code),
            resume_directory,
        )
    else:
        source_path.rename(resume_directory)
        log.info("Resuming a job that latentdrift %s interrupted", _VERSION_1_RELEASE)


def _compute_version_1_fingerprint(config: dict[str, Any], input_files: list[Path]) -> str:
    digest = hashlib.sha256(json.dumps([config, _VERSION_1_RELEASE], sort_keys=True).encode())
    for path in input_files:
        digest.update(bytes.fromhex(hash_file(path)))
    return digest.hexdigest()


def _compose_version_1_config() -> dict[str, Any] | None:
    """Compose the current job as version 1 did. Return None if it overrides a later setting or the callbacks.

    The job's own configuration cannot be used: its typed fields convert 1 to 1.0, and version 1 hashed the 1.
    """
    hydra_config = HydraConfig.get()
    overrides = [*hydra_config.overrides.hydra, *hydra_config.overrides.task]
    # The logger is not part of the fingerprint, so it may have later settings.
    overrides = [override for override in overrides if not override.lstrip("+~").startswith("logger.")]
    try:
        with SCHEMA_FACTORY.set(_create_version_1_schema):
            config = hydra.compose(hydra_config.job.config_name, overrides)
        resolved_config: Any = OmegaConf.to_container(config, resolve=True)
    except ConfigCompositionException, OmegaConfBaseException:
        return None
    default_callbacks = OmegaConf.to_container(OmegaConf.load(CONF / "callbacks" / "default.yaml"))
    if resolved_config.pop("callbacks", default_callbacks) != default_callbacks:
        return None
    return resolved_config | {"logger": None}


def _create_version_1_schema(settings_class: Any) -> DictConfig:
    """Return the current defaults of only the version-1 fields, without types."""
    names = " ".join(_VERSION_1_FIELDS.get(base.__name__, "") for base in settings_class.__mro__).split()
    defaults = asdict(settings_class()) if names else {}
    return DictConfig({name: value for name, value in defaults.items() if name in names})
