"""The stored form of a checkpoint, and where it goes. The client reads `catalog`, which needs no torch."""
