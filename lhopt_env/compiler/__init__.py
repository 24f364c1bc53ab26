"""The C compiler of the machine, which speeds up small models and populations on a CPU."""
