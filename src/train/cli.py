"""`python -m train`: compose the config, do its action, and turn the outcome into an exit status."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

import yaml
from rich.console import Console

from train.config import keys
from train.config.compose import compose
from train.config.schema import Config
from train.errors import ConfigError, RunError
from train.launch import run
from train.plan_view import render
from train.planning import plan
from train.run_folder import claim_folder, write_json

DONE, FAILED, REFUSED = 0, 1, 2

# Each takes the config and returns the exit status. They are named, so that none pays for another's imports.
ACTIONS = {
    "train": "train.cli:_train",
    "plan": "train.cli:_plan",
    "verify": "train.verify.action:main",
}


def _train(config: Config) -> int:
    return DONE if run(config).ok else FAILED


def _plan(config: Config) -> int:
    planned = plan(config)
    Console(highlight=False).print(render(planned, detailed=True))
    folder = claim_folder(config)
    if not folder.metrics.exists():  # A run's own record stays as it is.
        folder.write_job(planned.job)
        write_json(folder.plan, planned.to_dict())
    return DONE if planned.ok else REFUSED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m train")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-cd", "--config-dir", help="a folder whose files add to ours or replace them")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed config, and stop")
    return parser


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    try:
        config = compose(*arguments.overrides, config_dir=arguments.config_dir)
        if arguments.cfg:
            print(yaml.safe_dump(keys.nest(keys.flatten(config)), sort_keys=False), end="")
            return DONE
        return int(pkgutil.resolve_name(ACTIONS[config.action])(config))
    except (ConfigError, RunError) as error:
        print(error, file=sys.stderr)
        return REFUSED if isinstance(error, ConfigError) else FAILED
