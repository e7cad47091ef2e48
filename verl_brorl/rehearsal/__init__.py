"""Runs a GPU command in miniature on the CPU."""
