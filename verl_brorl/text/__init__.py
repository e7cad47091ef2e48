"""Prompts, traces and cells as text and as tokens, which training and the commands must read alike."""
