"""The mathematics, one equation a function. It imports torch and numpy, and nothing of ours, of verl or of Ray."""
