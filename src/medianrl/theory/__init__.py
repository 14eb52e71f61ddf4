"""Constants, bounds and certificates. docs/reference/guarantees.md has the proofs."""

from medianrl.theory import published
from medianrl.theory.constants import Problem

__all__ = ["Problem", "published"]
