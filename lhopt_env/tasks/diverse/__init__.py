"""Families that each pose another kind of optimisation problem.

Each starts as its field does and has no starting rate. A number that varies between draws is in the data or in a
buffer, so that the draws share a compiled graph.
"""

from lhopt_env.tasks.diverse import gradients, networks, noiseless, parameters
from lhopt_env.tasks.drawing import by_name

DIVERSE_FAMILIES = by_name(*parameters.KINDS, *networks.KINDS, *gradients.KINDS, *noiseless.KINDS)
