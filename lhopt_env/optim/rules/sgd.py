"""The rule `sgd`."""

from torch import Tensor

from lhopt_env.optim.rules.base import Context, Rule


class Sgd(Rule):
    """u = m / the running RMS of the gradient, so that the rate is a step size in the weights' unit, as Adam's is."""

    elementwise = True

    def direction(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> Tensor:
        context.kernels.along_rows(_average, state["momentum"], gradient, context.k.scale, context.k.mix)
        return self.last_direction(state, context)

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        return state["momentum"] * context.k.sgd_gain


def _average(momentum: Tensor, gradient: Tensor, scale: Tensor, mix: Tensor) -> None:
    momentum.lerp_(gradient * scale, mix)


class PlainSgd(Rule):
    """`torch.optim.SGD`: u is the undamped sum of gradients, with the weight decay inside it."""

    buffers, elementwise = ("momentum", "direction"), True

    def direction(self, gradient: Tensor, state: dict[str, Tensor], context: Context) -> Tensor:
        k = context.k
        gradient, penalty = gradient * k.scale, context.weights() * k.weight_decay
        state["momentum"].lerp_(gradient, k.mix)
        # The decoupled decay that follows every rule puts the penalty back.
        return state["direction"].mul_(1 - k.mix).add_((gradient + penalty) * (k.mix > 0)) - penalty

    def last_direction(self, state: dict[str, Tensor], context: Context) -> Tensor:
        return state["direction"]
