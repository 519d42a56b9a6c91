"""Checks that find, early and by name, what would make a run end wrongly."""
