"""Runs text that a model wrote, on this node or on a SandboxFusion service. `jobs.py` is its entry."""
