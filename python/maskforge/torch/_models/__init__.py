"""What works on a whole model: converting, pruning, tuning, saving and loading."""
