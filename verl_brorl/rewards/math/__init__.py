"""The math reward. `reward.py` is its entry."""
