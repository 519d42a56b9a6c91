"""`launch drill`: a job is run twice, once with faults, and the weights are compared."""
