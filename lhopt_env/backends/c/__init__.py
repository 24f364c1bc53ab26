"""Compiles one member's tensor function to C in which each lane of a CPU's vectors is one member of a stack.

Every scalar of the function becomes a vector, so rows of any length, and products of any shape, fill the vector units.
"""
