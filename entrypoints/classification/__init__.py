"""The parts of imagenet.py."""
