"""Lists the packages; all other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# The one copy of the recipes sits at the top of the repository and ships as verl_brorl.recipes.
setup(
    packages=[*find_packages(include=["verl_brorl*"]), "verl_brorl.recipes"],
    package_dir={"verl_brorl": "verl_brorl", "verl_brorl.recipes": "recipes"},
    package_data={
        "verl_brorl": ["py.typed"],
        "verl_brorl.analysis": ["*.jinja"],
        "verl_brorl.recipes": ["*.yaml", "methods/*.yaml"],
    },
)
