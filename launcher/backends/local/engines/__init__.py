"""The ways to run a host on this machine: as a container, or as a tree of processes."""
