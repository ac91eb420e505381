"""Let a Hydra sweeper, the grid or a plugin, choose the jobs. We compose and run them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.hydratron_launcher import BatchLauncher, Launch
from train.config import keys
from train.config.overrides import key_of, sort_overrides
from train.config.sources import Sources, parse, search_path
from train.errors import ConfigError


def is_swept(line: str) -> bool:
    """What Hydra's grammar refuses is not: `compose` takes it as text, or says what is wrong with it."""
    is_one_split = key_of(line) == "data.split" and not set(line) & set("'\"(")  # Such as 98,2,0.
    if is_one_split or key_of(line) in ("hydra.run.dir", "hydra.sweep.dir"):
        return False
    with suppress(HydraException):
        return parse(line).is_sweep_override()
    return False


def value_of(line: str) -> Any:
    """A plugin may hand a value back without its quotes, and then it is text."""
    with suppress(HydraException):
        if not is_swept(line):
            return parse(line).value()
    return line.partition("=")[2]


def split(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides that all jobs share, and those that vary. As in Hydra, a key's last mention counts."""
    last = {key_of(line): line for line in overrides}
    swept = [line for line in last.values() if is_swept(line)]
    for line in swept:
        if key_of(line).startswith(("hydra.", "hydra/")):
            raise ConfigError(f"{line}: Hydra's own settings cannot be swept. Quote a value with commas.")
    return [line for line in overrides if last[key_of(line)] not in swept], swept


class _Loader(ConfigLoaderImpl):
    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Sweepers call this to try each job. Hydra does not know our keys, and would stop at a bad job."""
        return master_config


class HydraSettings:
    """Hydra's own section, from its defaults, the config files and the overrides."""

    def __init__(self, fixed: Sequence[str], folders: Sequence[Path]) -> None:
        setup_globals()
        sources, self._loader = Sources(folders), _Loader(search_path(folders))
        given = sort_overrides(tuple(fixed), sources)
        layers, options = sources.layers(list(given.choices.values()))
        sections = [layer.file.content.get("hydra", {}) for layer in layers if not layer.package]
        groups = [line for key, line in given.hydra.items() if "/" in key]
        values = [line for key, line in given.hydra.items() if "/" not in key]
        chosen = [
            f"{group}={options[group]}" for group in options if group.startswith("hydra/") and options[group]
        ]
        try:
            self.config = self._loader.load_configuration(None, chosen + groups, RunMode.MULTIRUN)
            with open_dict(self.config):
                self.config.hydra.merge_with(*sections)
            self._loader._apply_overrides_to_config([*map(parse, values)], self.config)
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(str(error).partition("\nConfig search path")[0].strip()) from None
        self._typed = set(given.hydra)
        self._sections = [OmegaConf.create(section) for section in sections[1:]]

    def raw(self, key: str) -> Any:
        """A value below `hydra.`, with its interpolations left in."""
        value: Any = OmegaConf.to_container(self.config.hydra, enum_to_str=True)
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def is_stated(self, key: str) -> bool:
        parent, _, name = key.rpartition(".")
        in_files = (name in (OmegaConf.select(section, parent) or {}) for section in self._sections)
        return f"hydra.{key}" in self._typed or any(in_files)

    def refuse_what_we_replace(self) -> None:
        if not self.raw("launcher._target_").endswith(".BasicLauncher"):
            raise ConfigError(
                "hydra/launcher: Hydratron starts the jobs itself. For a cluster, use launcher=slurm."
            )
        if self.raw("callbacks"):
            raise ConfigError(
                "hydra.callbacks are not called, because Hydra does not run the jobs. Remove them."
            )

    def drive(self, swept: Sequence[str], fixed: Sequence[str], folder: Path, launch: Launch) -> None:
        hydra, taken = self.config.hydra, {keys.canonical(key_of(line)) for line in (*fixed, *swept)}
        with open_dict(hydra):
            hydra.sweep.dir = str(folder).replace("${", r"\${")
            hydra.launcher = {"_target_": f"{BatchLauncher.__module__}.{BatchLauncher.__name__}"}
            if params := self.raw("sweeper.params"):
                hydra.sweeper.params = {
                    k: v for k, v in params.items() if keys.canonical(key_of(k)) not in taken
                }
        context = HydraContext(self._loader, Callbacks())
        try:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=launch, config=self.config
            )
            sweeper.sweep(list(swept))
        except (HydraException, OmegaConfBaseException, ImportError) as error:
            raise ConfigError(f"The sweeper cannot go on: {str(error).strip()}") from None
