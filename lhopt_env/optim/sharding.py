"""Update rules on parameters that are split over ranks."""

import dataclasses

from torch import Tensor

from lhopt_env.backends.c.compiler import Compiler
from lhopt_env.optim.params import Param
from lhopt_env.optim.rules import Adam, PlainSgd, Sgd
from lhopt_env.optim.transform import Coefficients, Stack, Transform


def weight_shaped(transform: Transform) -> tuple[str, ...]:
    """The state that is split as the weight is. All ranks hold the rest in full."""
    return (*transform.buffers, "direction", "previous", "accumulated", "master")


class Gathered:
    """Runs a transform that needs the whole matrix: orthogonalising a shard is not orthogonalising the matrix.

    One matrix at a time is gathered. Every rank makes the same update, and keeps its own piece.
    """

    def __init__(self, transform: Transform) -> None:
        self.transform, self.buffers, self.refreshing = transform, transform.buffers, transform.refreshing

    def update(self, param: Param, gradient: Tensor, k: Coefficients, stack: Stack) -> None:
        shard, pieces = param.shard, param.state
        assert shard is not None
        gathered = {name: shard.whole(pieces[name]) for name in self.buffers if name != "direction"}
        if "direction" in pieces:
            # An update only writes it.
            gathered["direction"] = pieces["direction"].new_empty(param.shape)
        whole = dataclasses.replace(param, weight=shard.whole(param.weight), state=pieces | gathered, shard=None)
        self.transform.update(whole, shard.whole(gradient), k, stack)
        param.weight.copy_(shard.own(whole.weight))
        for name, tensor in whole.state.items():
            is_whole = name in gathered or (name not in pieces and name in weight_shaped(self))
            pieces[name] = shard.own(tensor).clone() if is_whole else tensor

    def direction(self, param: Param, k: Coefficients, compiler: Compiler) -> Tensor:
        return self.transform.direction(param, k, compiler)


def across_shards(transform: Transform, param: Param) -> Transform:
    if param.shard is None or param.shard.pieces == 1 or type(transform) in (Adam, Sgd, PlainSgd):
        return transform
    return Gathered(transform)
