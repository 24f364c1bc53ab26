"""A run as an episode: who computes its gradients, what it is paid, and when it ends."""
