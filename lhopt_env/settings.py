"""The base of all settings: one declaration serves keywords, recipe keys and command-line flags."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from lhopt_env.names import unknown


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise unknown("setting", key, cls.model_fields)
        return values

    @field_validator("*")
    @classmethod
    def _in_home(cls, value: Any) -> Any:
        """No shell expands a path in a recipe, or one after an equals sign."""
        return value.expanduser() if isinstance(value, Path) else value

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Like the constructor, with a one-line error."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise ValueError(describe(error)) from None


def describe(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        if problem["type"] == "value_error":
            problems.append(str(problem["ctx"]["error"]))
        elif problem["type"] == "missing":
            problems.append(f"The setting {problem['loc'][0]!r} is required.")
        else:
            where = ".".join(map(str, problem["loc"]))
            problems.append(f"Setting {where!r} cannot be {problem['input']!r:.80}: {problem['msg']}.")
    return " ".join(problems)
