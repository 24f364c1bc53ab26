"""The C for each of torch's element-wise operators."""

from collections.abc import Sequence
from typing import Any

import torch

from lhopt_env.compiler.toolchain import Unsupported

# By the operator's name: its template, and its operands' names with their defaults.
_BINARY: dict[str, float | None] = {"self": None, "other": None}
_UNARY: dict[str, float | None] = {"self": None}
_TEMPLATES: dict[str, tuple[str, dict[str, float | None]]] = {
    "add": ("{0} + {2} * {1}", _BINARY | {"alpha": 1}),
    "sub": ("{0} - {2} * {1}", _BINARY | {"alpha": 1}),
    "rsub": ("{1} - {2} * {0}", _BINARY | {"alpha": 1}),
    "mul": ("{0} * {1}", _BINARY),
    "div": ("{0} / {1}", _BINARY),
    "maximum": ("larger({0}, {1})", _BINARY),
    "minimum": ("smaller({0}, {1})", _BINARY),
    "clamp": ("smaller(larger({0}, {1}), {2})", _UNARY | {"min": -torch.inf, "max": torch.inf}),
    "where": ("pick({0} != 0, {1}, {2})", {"condition": None} | _BINARY),
    "lerp": ("lerp({0}, {1}, {2})", {"self": None, "end": None, "weight": None}),
    "addcmul": ("{0} + {3} * {1} * {2}", {"self": None, "tensor1": None, "tensor2": None, "value": 1}),
    "threshold_backward": ("pick({1} <= {2}, splat(0), {0})", {"grad_output": None, "self": None, "threshold": None}),
    **dict.fromkeys(("logical_and", "bitwise_and"), ("truth(({0} != 0) & ({1} != 0))", _BINARY)),
    **dict.fromkeys(("logical_or", "bitwise_or"), ("truth(({0} != 0) | ({1} != 0))", _BINARY)),
    **dict.fromkeys(("logical_not", "bitwise_not"), ("truth({0} == 0)", _UNARY)),
    **{
        name: (f"truth({{0}} {sign} {{1}})", _BINARY)
        for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    **{
        name: (template, _UNARY)
        for name, template in {
            "neg": "-{0}",
            "abs": "magnitude({0})",
            "sign": "truth({0} > 0) - truth({0} < 0)",
            "reciprocal": "1 / {0}",
            "sqrt": "root({0})",
            "rsqrt": "1 / root({0})",
            "relu": "at_least({0}, splat(0))",
            "exp": "exponential({0})",
            "expm1": "exponential_less_one({0})",
            "sigmoid": "1 / (1 + exponential(-{0}))",
            "tanh": "hyperbolic_tangent({0})",
            "log": "logarithm({0})",
            "log1p": "logarithm1p({0})",
            "sin": "sine({0})",
            "cos": "cosine({0})",
            "erf": "error_function({0})",
        }.items()
    },
}
_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "root({0})", -0.5: "1 / root({0})", -1: "1 / {0}"}
# Whole numbers are held as floats, so only operators that keep them small and whole may make them.
_WHOLE = {"add", "sub", "rsub", "neg", "abs", "maximum", "minimum", "clamp", "where"}
_TRUTHS = {name for name, (template, _) in _TEMPLATES.items() if template.startswith("truth(")} | {"where"}

# A float holds every whole number up to this.
EXACT = 2**24
POINTWISE = {*_TEMPLATES, "pow"}


def template_of(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any], dtype: torch.dtype
) -> tuple[str, list[Any]]:
    """The template of a call whose result has `dtype`, and its operands."""
    if dtype != torch.float32 and name not in (_TRUTHS if dtype == torch.bool else _WHOLE):
        raise Unsupported(f"{name} gives {dtype}")
    if dtype == torch.int64 and any(isinstance(each, int) and abs(each) >= EXACT for each in arguments):
        raise Unsupported(f"{name} gives whole numbers that are too large for a float")
    if name == "pow":
        if not isinstance(arguments[1], int | float) or arguments[1] not in _POWERS:
            raise Unsupported("pow has an unusual exponent")
        return _POWERS[arguments[1]], [arguments[0]]
    template, defaults = _TEMPLATES[name]
    given = dict(zip(defaults, arguments, strict=False)) | keywords
    if len(arguments) > len(defaults) or any(given[key] is not None for key in given.keys() - defaults.keys()):
        raise Unsupported(f"{name} has an unusual option")
    return template, [default if given.get(key) is None else given[key] for key, default in defaults.items()]
