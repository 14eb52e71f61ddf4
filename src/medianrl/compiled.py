"""What you need to write a compiled environment of your own. docs/reference/compiled.md shows how."""

from medianrl.core.spaces import Box, Discrete
from medianrl.engine.compiling import inlined
from medianrl.engine.memory import lookup
from medianrl.engine.noise import normal, uniform
from medianrl.envs.compiled import CompiledEnv
from medianrl.training.check import check_env

__all__ = ["Box", "CompiledEnv", "Discrete", "check_env", "inlined", "lookup", "normal", "uniform"]
