"""From Hydra's config to plain values."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from calib_lightning.base.errors import UserError


def plain(config: DictConfig) -> dict[str, Any]:
    """The config as dicts and lists, with interpolations resolved."""
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise UserError(f"{missing[0]}= is required")
    values = OmegaConf.to_container(config, resolve=True)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def escaped(value: Any) -> Any:
    """So that OmegaConf takes no text in it for an interpolation."""
    if isinstance(value, dict | list):
        return (
            {key: escaped(each) for key, each in value.items()} if isinstance(value, dict) else [*map(escaped, value)]
        )
    return value.replace("${", r"\${") if isinstance(value, str) else value
