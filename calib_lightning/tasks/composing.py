"""From typed settings to a `Command`, through Hydra: with paths that it cannot parse, and errors that it buries."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, InstantiationException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calib_lightning.base import CONF, Crash, UserError, did_you_mean, error_in_one_line, storage_error
from calib_lightning.studies import Command

# The errors that the user can fix, which are shown as one line with no traceback.
USER_FIXABLE_ERRORS = (UserError, HydraException, OmegaConfBaseException)
# Each of these three matches a `key=value` whose value may need quotes, and captures the key and the value.
_PATH_OVERRIDE = re.compile(
    r"(\+{0,2}(?:out|runs?|file|labels|bundle|input|test_sets\.[^=]+"
    r"|[\w.]+\.(?:root|weights|frost_photographs|transfer_from|(?:train|test|image)_folder)))=(.+)",
    re.DOTALL,
)
_PATH_OR_LIST = re.compile(r"(\w+\.classes|report\.style)=([^[].*)", re.DOTALL)
_FREE_TEXT = re.compile(
    r"((?:name|data\.sheet|data\.\w+_column|decision\.positive(?!=\[))"
    r"(?==(?!(?i:false)$|\$\{)(?:[^,]|, )*$)|report\.baseline)=(.+)",
    re.DOTALL,
)  # name=a,b is a sweep.


def compose_command(words: Sequence[str], untyped: Sequence[str] = ()) -> Command:
    """Compose the command line's own words outside its process. The overrides `untyped` count as defaults."""
    if flags := [word for word in words if not isinstance(word, str) or word.startswith("-")]:
        raise UserError(f"{flags[0]!r:.80} is no setting: give each as text, such as 'method=swag'")
    callers_hydra = GlobalHydra.instance().hydra  # The caller may be a Hydra program too.
    GlobalHydra.instance().clear()
    try:
        overrides = allow_keys_of_stored_run([quote_paths(word) for word in words])
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return Command(resolve_config(compose("config", [*untyped, *overrides])), overrides, words)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain_settings_error(error)) from error
    finally:
        if callers_hydra:
            GlobalHydra.instance().initialize(callers_hydra)


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return the config as dicts and lists, with its interpolations resolved."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def unquote_paths(argument: str) -> str:
    """Undo `quote_paths`."""
    bare = argument.replace("'", "")
    return bare if quote_paths(bare) == argument else argument


def quote_paths(argument: str) -> str:
    """Return the argument with quotes around a value that is a path or a name.

    Hydra rejects a bare one with accents, brackets or `=`. `[a,b]` stays a list of paths.
    """
    match = _PATH_OVERRIDE.fullmatch(argument) or _PATH_OR_LIST.fullmatch(argument) or _FREE_TEXT.fullmatch(argument)
    if match is None or match[2] == "null" or match[2].lstrip("[")[:1] in ("'", '"'):
        return argument
    key, value = match.groups()

    def quoted(path: str) -> str:
        braced = re.match(r".*\$\{[^/]*", path)  # An interpolation, unless something has that very name.
        is_literal = braced and Path(braced[0]).expanduser().exists()
        return QuotedString(path.replace("${", r"\${") if is_literal else path, Quote.single).with_quotes()

    if key == "runs" and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return f"{key}=[{','.join(quoted(path.strip()) for path in value[1:-1].split(','))}]"
    if key != "out" and "," in value and all(Path(path).exists() for path in value.split(",")):
        return f"{key}={','.join(map(quoted, value.split(',')))}"  # A sweep over paths.
    return f"{key}={quoted(value)}"


def allow_keys_of_stored_run(arguments: list[str]) -> list[str]:
    """Return the arguments with `++` before each nested key that the stored run of `run=` has.

    Hydra knows only the keys of the default options, and `++` tells it that a key may be new.
    """
    configs: list[Any] = []
    run_arguments = [argument for argument in arguments if argument.startswith("run=")]
    for override in OverridesParser.create().parse_overrides(run_arguments):
        runs = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
        for run in runs:
            path = Path(str(getattr(run, "text", run)).replace(r"\${", "${")).expanduser() / "config.yaml"
            with suppress(OSError, yaml.YAMLError):  # The fault is named when the run is opened.
                configs.append(yaml.safe_load(path.read_bytes()))
    stored_keys = {key for config in configs for key in _dotted_keys(config, "") if "." in key}
    return [f"++{argument}" if argument.partition("=")[0] in stored_keys else argument for argument in arguments]


def explain_settings_error(error: Exception) -> str:
    """Return one line that explains an error in the settings."""
    message = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not one of {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read '{error.override}': write key=value, and quote a value that has special characters"
    if unknown := re.match(r"Could not override '([^']+)'", message):
        key = unknown[1]
        if key == "experiment":
            return "an experiment is added with a plus: +experiment=NAME"
        built_in_keys = _built_in_keys()
        if key in built_in_keys:
            return f"{key} is not a setting of the chosen {key.partition('.')[0]}"
        hint = did_you_mean(key, built_in_keys)
        if key.startswith("trainer."):
            hint += f"{' ' if hint else '. '}Other Trainer arguments take a plus: +{key}=…"
        return f"there is no setting {key}{hint}"
    return (
        error_in_one_line(error) if isinstance(error, UserError | InstantiationException) else message.splitlines()[0]
    )


def as_reportable_error(error: Exception) -> UserError | Crash:
    """Return the error as one of plain text, which can pass between processes. Only a crash keeps its traceback."""
    if isinstance(error, USER_FIXABLE_ERRORS):
        return UserError(explain_settings_error(error))
    if isinstance(error, Crash):
        return error
    if disk_error := storage_error(error):
        return disk_error
    return Crash(f"{type(error).__name__}: {error_in_one_line(error)}", "".join(traceback.format_exception(error)))


def _dotted_keys(node: Any, prefix: str) -> Iterator[str]:
    """Yield the dotted key of every group and setting in a nested config."""
    if not isinstance(node, dict):
        return
    for name, value in node.items():
        yield f"{prefix}{name}"
        yield from _dotted_keys(value, f"{prefix}{name}.")


def _built_in_keys() -> list[str]:
    """Return the dotted keys of every file in `conf/`, whichever options are chosen."""
    keys = list(_dotted_keys(yaml.safe_load((CONF / "config.yaml").read_bytes()), ""))
    for path in CONF.glob("*/*.yaml"):
        keys += [path.parent.name, *_dotted_keys(yaml.safe_load(path.read_bytes()), f"{path.parent.name}.")]
    return keys
