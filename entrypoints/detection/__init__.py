"""What maskrcnn.py and ssd.py are built from."""
