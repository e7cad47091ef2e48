"""The `brorl:` settings, the recipes, and the checks that a launch passes before any model loads."""
