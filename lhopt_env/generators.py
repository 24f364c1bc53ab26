"""The lock on the global generators of torch, NumPy and Python."""

import os
import threading

# Whoever swaps their states holds this until they are back. Two threads would otherwise restore each other's.
GLOBAL_GENERATORS = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child would wait for ever for a thread that it does not have.
    os.register_at_fork(
        before=GLOBAL_GENERATORS.acquire,
        after_in_parent=GLOBAL_GENERATORS.release,
        after_in_child=GLOBAL_GENERATORS.release,
    )
