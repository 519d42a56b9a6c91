"""What a checkpoint takes from the script, and how the script gets it back."""
