"""The update rules. Importing a rule's module registers it in ``RULES``."""

from . import additive, auto, batch, multiplicative, naive_bayes
from .rule import RULES, Rule

__all__ = ["RULES", "Rule", "additive", "auto", "batch", "multiplicative", "naive_bayes"]
