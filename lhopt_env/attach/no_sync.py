"""Steps under DDP's `no_sync`, where each rank has a gradient of its own and accumulates it by itself."""

import math

import numpy as np
import torch
from torch import Tensor

from lhopt_env.optim.core import InnerOptimizer
from lhopt_env.optim.distributed.group import TrainingGroup
from lhopt_env.optim.gradients import gradient_norms


def reconcile(
    core: InnerOptimizer, gradients: list[Tensor | None], group: TrainingGroup, scaled: bool
) -> np.ndarray | None:
    """Readies this rank's gradients for `core.step`, and returns the `norms` for it.

    Under `no_sync` they are averaged only for a sample of the statistics or an update. Else the ranks only agree on
    whether the step is valid.
    """
    ranks = group.ranks
    if not group.unsynchronised:
        core.accumulator.reduce()
        return None
    norm = gradient_norms(gradients)[0][0]
    if scaled:
        # An evaluation after the backward pass looks like `no_sync` too, but leaves all ranks the same gradient.
        if len(set(ranks.gather(str(norm)))) > 1:
            raise ValueError(
                "Under no_sync each rank's GradScaler sees its own overflows, and their scales drift apart. Call "
                "step() only after a synchronised backward pass, or use bfloat16."
            )
        return None
    dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
    found = ranks.sum(np.array([*(gradient is not None for gradient in gradients), *dense, not np.isfinite(norm)]))
    if found[-1]:
        return np.array([math.nan])
    for index, (param, present, any_dense) in enumerate(zip(core.params, *found[:-1].reshape(2, -1), strict=True)):
        if (gradient := gradients[index]) is None and present:
            precise = torch.promote_types(param.weight.dtype, torch.float)
            gradient = torch.zeros_like(param.weight, dtype=precise)
            gradients[index] = gradient if any_dense else gradient.to_sparse(1)
        elif gradient is not None and any_dense:
            gradients[index] = gradient.to_dense()
    if core.reads_next_gradient():
        ranks.average(gradients)
        return None
    core.accumulator.leave_unreduced(ranks)
    # The norm of the mean gradient is not known, and a norm of zero enters no statistic.
    return np.zeros(1)
