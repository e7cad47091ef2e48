"""Responses that need no solving, with which `check` and the rehearsal look for holes in a reward."""
