import pytest


@pytest.fixture(scope="session")
def compose():
    """Composes verl's config from command-line overrides, as main_ppo does."""
    import hydra
    import verl  # noqa: F401  (loads the plugin)

    def compose(*overrides):
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            return hydra.compose("ppo_trainer", list(overrides))

    return compose
