"""What a GRPO run needs of the config."""

from train.checks.problem import Rule

RULES: tuple[Rule, ...] = ()
