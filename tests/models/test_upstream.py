"""Fails when upstream source that we reach into has changed.

If the reach still holds, record the new source: `python tests/models/test_upstream.py MODULE`.
"""

import ast
import hashlib
import importlib.util
import json
import sys
from pathlib import Path

import pytest

UPSTREAM = Path(importlib.util.find_spec("train_models.upstream").origin).parent
RECORDS = Path(__file__).with_name("upstream_fingerprints")
MODULES = sorted(path.stem for path in UPSTREAM.glob("[!_]*.py"))


def relied_on(module):
    """Read, not imported: some of these modules patch the process that imports them."""
    body = ast.parse((UPSTREAM / f"{module}.py").read_text()).body
    (table,) = [node.value for node in body if isinstance(node, ast.Assign) and "RELIES_ON" in ast.dump(node)]
    return ast.literal_eval(table)


def fingerprint(target):
    """None where the package is not installed."""
    module, _, name = target.partition(":")
    package, *folders = module.split(".")
    if (spec := importlib.util.find_spec(package)) is None:
        return None
    path = Path(next(iter(spec.submodule_search_locations)), *folders)
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    node = ast.parse(source)
    for part in filter(None, name.split(".")):
        node = next(child for child in ast.walk(node) if child is not node and _defines(child, part))
    text = ast.get_source_segment(source, node) if name else source
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _defines(node, name):
    if isinstance(node, ast.Assign):
        return any(getattr(target, "id", None) == name for target in node.targets)
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name


@pytest.mark.parametrize("module", MODULES)
def test_upstream_source_is_unchanged(module):
    recorded = json.loads((RECORDS / f"{module}.json").read_text())
    reasons = relied_on(module)

    assert recorded.keys() == reasons.keys()
    for target, reason in reasons.items():
        assert fingerprint(target) in (recorded[target], None), f"{target} has changed. Why we care: {reason}"


if __name__ == "__main__":
    for module in sys.argv[1:]:
        record = {target: fingerprint(target) for target in relied_on(module)}
        (RECORDS / f"{module}.json").write_text(json.dumps(record, indent=2) + "\n")
