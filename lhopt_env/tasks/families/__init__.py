"""Random families of tasks, for training policies. A family's docstring is its line in `lhopt tasks`.

Shapes come from short lists, and a number that varies between draws is in the data or in a buffer, so that the draws
share a few traced graphs. The families of the last four files start as their fields do, and have no starting rate.
"""

from lhopt_env.tasks.families import basic, gradients, harder, networks, noiseless, parameters, unusual
from lhopt_env.tasks.families.varied import varied

# Their order decides what a seed of family-varied draws.
_KINDS = {
    family.__name__.replace("_", "-"): family
    for file in (basic, harder, unusual, parameters, networks, gradients, noiseless)
    for family in file.KINDS
}
FAMILIES = {f"family-{name}": family for name, family in (_KINDS | {"varied": varied(_KINDS)}).items()}
