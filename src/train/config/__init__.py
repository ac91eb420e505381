"""From overrides and YAML files to a typed `Config`. Only this package composes with Hydra."""
