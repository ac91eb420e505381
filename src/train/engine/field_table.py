"""Regenerate the table of Megatron's fields after an upgrade: `python -m train.engine.field_table`."""

import dataclasses
import enum
import json
import types
import typing
from typing import Any, Union

import torch

from train.config.kinds import Kind, either, kind_of
from train.config.megatron_fields import TABLE
from train.engine.configs import ACTIVATIONS, CONFIG_CLASSES, DTYPES

# Where the annotation says less than the field accepts, or names an object that we build from plain values.
_KINDS = {
    "activation_func": Kind(("str",), options=tuple(ACTIVATIONS)),
    "cuda_graph_modules": Kind(("list",), ("str",)),
    "q_lora_rank": Kind(("int", "null")),
    "quant_recipe": Kind(("dict", "null")),
}
_DEFAULTS = {"activation_func": "gelu", "cuda_graph_modules": []}


def _kind(hint: Any) -> Kind:
    """No types at all for a callable or another object that a config cannot state."""
    if hint is torch.dtype:
        return Kind(("str",), options=tuple(DTYPES))
    if isinstance(hint, enum.EnumType):
        return Kind(("str",), options=tuple(hint.__members__))
    if typing.get_origin(hint) in (Union, types.UnionType):
        return either([_kind(argument) for argument in typing.get_args(hint)])
    try:
        return kind_of(hint)
    except TypeError:
        return Kind(())


def _default(field: dataclasses.Field[Any]) -> Any:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, enum.Enum):
        return value.name
    return _DEFAULTS.get(field.name, list(value) if isinstance(value, tuple) else value)


def describe_fields() -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for config, cls in CONFIG_CLASSES.items():
        for field in dataclasses.fields(cls):
            kind = _KINDS.get(field.name) or _kind(field.type)
            if field.name.startswith("_") or not field.init or set(kind.types) <= {"null"}:
                continue
            if field.default is None:
                kind = either([kind, Kind(("null",))])
            described = {name: list(values) for name, values in dataclasses.asdict(kind).items() if values}
            row = rows.setdefault(field.name, {"configs": [], "default": _default(field), **described})
            if not (config == "mla" and row["configs"]):
                row["configs"].append(config)
    return rows


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(row)}" for name, row in describe_fields().items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
