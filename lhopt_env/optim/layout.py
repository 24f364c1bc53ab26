"""What is kept for each parameter, and which parameters share a bucket."""

import math
from collections.abc import Hashable, Mapping, Sequence

from lhopt_env.observers.shards import Shard
from lhopt_env.optim.params import Param
from lhopt_env.optim.rules.base import Rule

# A larger bucket saves no more calls that matter, and its temporaries would add to the peak memory.
MOST_WEIGHTS = 2**22
# So many stay in a CPU's cache from one operation to the next. A tensor of this size is quicker alone there.
CACHED_WEIGHTS = 2**17
# The statistics read a sketch of each tensor: every n-th weight. These many keep a cosine's error near 0.003.
SKETCH_OF_MODEL, SKETCH_OF_TENSOR = 100_000, 256
LONGEST_STRIDE = 41
SKETCHES = ("previous", "direction", "start", "move")


def sketch_stride(size: int, weights: int) -> int:
    """For a tensor of `size` in a model of so many `weights`."""
    stride = max(1, min(LONGEST_STRIDE, weights // SKETCH_OF_MODEL, size // SKETCH_OF_TENSOR))
    # A stride that shares a factor with the shape would meet only some of the columns.
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _other_shapes(param: Param, rule: Rule, members: int) -> dict[str, tuple[int, ...]]:
    """Of the state that is not shaped like the weights, over all ranks."""
    sketches = [name for name in SKETCHES if param.stride > 1 and name not in rule.buffers]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(sketches, (members, -(-param.size // param.stride)))
    return shapes | {
        name: (members, param.matrices * rows, width) for name, (rows, width) in rule.extra_state().items()
    }


def state_shard(param: Param, rule: Rule, name: str) -> Shard:
    """How a tensor of a sharded parameter's state is laid out."""
    assert param.shard is not None
    shape = _other_shapes(param, rule, 1).get(name)
    return param.shard if shape is None else param.shard.of_state(shape)


def state_shapes(param: Param, rule: Rule, members: int) -> dict[str, tuple[int, ...]]:
    """All that a bucket keeps for a parameter on this rank."""
    names = ["previous"] * (not param.sparse) + ["direction"] * (not rule.elementwise)
    names += ["start", "move"] * param.has_path
    others, shapes = _other_shapes(param, rule, members), {}
    for name in (*names, *rule.buffers, *rule.extra_state()):
        shapes[name] = others.get(name, tuple(param.weight.shape))
        if param.shard and name in others:
            shapes[name] = tuple(map(len, state_shard(param, rule, name).place))
    return shapes


def drop_misfits(param: Param, rule: Rule) -> bool:
    """Of a single run's state. Where a preconditioner does not fit, the rule begins again. Returns whether any went."""
    shapes = state_shapes(param, rule, 1)
    misfits = {name for name in shapes.keys() & param.state.keys() if param.state[name].shape != shapes[name]}
    for name in misfits if misfits.isdisjoint(rule.extra_state()) else shapes:
        param.state.pop(name, None)
    return bool(misfits)


def in_buckets(params: Sequence[Param], kinds: Mapping[int, Hashable]) -> list[list[int]]:
    """The indices of `kinds`, in lists of one kind that have at most `MOST_WEIGHTS`, or a single parameter."""
    groups: dict[Hashable, list[list[int]]] = {}
    held: dict[Hashable, int] = {}
    for index, kind in kinds.items():
        if kind not in held or held[kind] + params[index].size > MOST_WEIGHTS:
            groups.setdefault(kind, []).append([])
            held[kind] = 0
        groups[kind][-1].append(index)
        held[kind] += params[index].size
    return [indices for lists in groups.values() for indices in lists]
