"""The machine: its hardware, the user's options for it, and packed matrices on its kernels."""
