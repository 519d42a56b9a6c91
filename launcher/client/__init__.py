"""What each command does, over both back ends."""
