"""What an agent sees and does, and the file that holds a trained one. It knows no optimiser."""
