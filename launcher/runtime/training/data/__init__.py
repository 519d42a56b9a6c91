"""Which samples each rank gets in each step, and how they are loaded."""
