"""The interface of a back end."""


class CannotStack(Exception):
    """The task's members have to run one by one. The message says why."""
