"""The error for a name that is not known."""

import difflib
from collections.abc import Iterable


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error to raise for `name`. It offers the near matches, or every choice when none is near."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name), choices, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Choose from: {', '.join(choices)}."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")
