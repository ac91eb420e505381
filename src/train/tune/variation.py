"""A config with some keys changed, without composing it again."""

from collections.abc import Mapping
from typing import Any

from train.config import keys
from train.config.origins import Tier, put
from train.config.schema import Config
from train.resolve.draft import Draft


def varied(config: Config, values: Mapping[str, Any], source: str) -> Config:
    """As if the user had added these keys or Megatron fields to the overrides."""
    draft = Draft(config)
    for key, value in values.items():
        put(draft.settings, keys.canonical(key), value, Tier.KEY, source)
    return draft.job().config
