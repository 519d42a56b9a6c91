"""Checkpoints. `manifest`, `catalog` and `retention` need no torch, so the client can use them too."""
