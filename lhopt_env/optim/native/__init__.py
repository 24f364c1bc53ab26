"""The update of a small model on a CPU, in C. There, calling torch costs more than the arithmetic does."""
