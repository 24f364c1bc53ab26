"""Finds the model of parameters that came without one, for its buffers and its modes."""

import gc
from collections.abc import Sequence

from torch import Tensor, nn

from lhopt_env.optim.params import unwrap


def model_of(parameters: Sequence[Tensor]) -> nn.Module | None:
    """The largest living modules that hold them. A parameter does not know its module, so all objects are searched."""
    objects, left = gc.get_objects(), set(map(id, parameters))
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    # A module that is still being built, or whose constructor failed, may lack its dictionaries.
    modules = [each for each in objects if type(each) in kinds and "_modules" in vars(each)]
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    pending = [module for module in modules if not left.isdisjoint(map(id, module._parameters.values()))]
    holders: dict[int, nn.Module] = {}
    while pending:
        if id(module := pending.pop()) not in holders:
            holders[id(module)] = module
            pending += parents.get(id(module), ())
    places = {id(parameter): place for place, parameter in enumerate(parameters)}

    def rank(module: nn.Module) -> tuple[int, int, int]:
        own = [places[id(parameter)] for parameter in module.parameters() if id(parameter) in places]
        return -len(own), min(own), -len(list(module.modules()))

    roots = []
    for module in sorted((module for key, module in holders.items() if key not in parents), key=rank):
        if not left.isdisjoint(held := set(map(id, module.parameters()))):
            roots.append(unwrap(module))
            left -= held
    return nn.ModuleList(roots) if len(roots) > 1 else next(iter(roots), None)
