"""The tasks of the `wild` suite: many kinds of job, each with the initialisation and loss that its field uses.

A change to one of them invalidates its stored peer results.
"""
