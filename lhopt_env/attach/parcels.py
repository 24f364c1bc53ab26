"""Nested values as one flat tuple, which is the only container that every way of saving a checkpoint gives back whole.

`torch.distributed.checkpoint` loads only those keys of a dictionary that a new optimiser already has, and its full
states turn keys into strings and drop what is empty. They also need a place for each leaf in the new optimiser's tuple.
"""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# A new optimiser makes room for this many leaves for each tensor of its model.
ROOM = 64


def to_parcel(plain: dict[str, Any], nested: Any, room: int) -> tuple[Any, ...]:
    """A JSON text, the leaves of `nested`, not copied, and `room` for more."""
    leaves: list[Tensor] = []

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return ["dict", *([key, outline(each)] for key, each in value.items())]
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(outline, value)]
        leaves.append(value)
        return len(leaves)

    return json.dumps(plain | {"outline": outline(nested)}), *leaves, *[0] * room


def from_parcel(parcel: Sequence[Any]) -> tuple[dict[str, Any], Any]:
    def filled(outline: Any) -> Any:
        if isinstance(outline, int):
            return parcel[outline]
        kind, *parts = outline
        if kind == "dict":
            return {key: filled(each) for key, each in parts}
        return (tuple if kind == "tuple" else list)(map(filled, parts))

    plain = json.loads(parcel[0])
    return plain, filled(plain.pop("outline"))
