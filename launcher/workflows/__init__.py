"""What works over either back end."""
