"""A stack whose passes are compiled to C."""

import logging
import warnings
from functools import cached_property

from torch import Tensor, fx

from lhopt_env.backends.c.compiler import Compiler
from lhopt_env.backends.c.kernel import Kernel, Refused
from lhopt_env.backends.checks import check_members
from lhopt_env.backends.graphs import Graph
from lhopt_env.backends.stacked import Stacked
from lhopt_env.compiler.toolchain import Unsupported, toolchain
from lhopt_env.optim.rules.base import PLAIN, Kernels

# Fewer members leave most lanes idle, and would take long to earn back the time to compile.
FEWEST_MEMBERS = 8

_log = logging.getLogger(__name__)


class Compiled(Stacked):
    """A pass that cannot be compiled is left to `vmap`, and the optimiser's functions are still compiled."""

    @cached_property
    def kernels(self) -> Kernels:  # type: ignore[override]
        try:
            return Compiler(toolchain()) if self.members >= FEWEST_MEMBERS else PLAIN
        except Unsupported as reason:
            message = f"Stacks are two to four times slower without a C compiler: {reason}."
            warnings.warn(f"{message} Install gcc or clang, name it in CC, or set compile=False.", stacklevel=1)
            return PLAIN

    def _stack(self, graph: fx.GraphModule, tensors: list[Tensor], axes: list[int | None]) -> Graph:
        example = [tensor if axis is None else tensor[0].clone() for tensor, axis in zip(tensors, axes, strict=True)]
        try:
            if isinstance(self.kernels, Compiler):
                kernel = Kernel(graph, example, [axis is not None for axis in axes], self.kernels.tools)
                if check_members(kernel, graph, tensors, axes, self._task):
                    return kernel
                raise Unsupported("its results differ from torch's")
        except (Unsupported, Refused) as reason:
            _log.info("The pass is not compiled: %s.", reason)
        return super()._stack(graph, tensors, axes)
