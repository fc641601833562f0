"""The cpu suite."""
