"""What the client and a container must agree on. It ships in every bundle, so it keeps to Python 3.10's own library."""
