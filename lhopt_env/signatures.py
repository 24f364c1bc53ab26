"""The error for a user's function that needs arguments, where it will be called with none."""

import inspect


def check_takes_no_arguments(function: object, name: str) -> None:
    if inspect.isfunction(function):
        try:
            inspect.signature(function, follow_wrapped=False).bind()
        except TypeError as error:
            raise ValueError(f"{name} is called with no arguments, and would be {error}.") from None
