import functools
import logging
import pickle

import pytest


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Once the plugin has loaded, its lines do not reach the root logger."""
    import verl  # noqa: F401

    monkeypatch.setattr(logging.getLogger("verl_brorl"), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def compose():
    """Composes verl's config from command-line overrides, as main_ppo does."""
    import hydra
    import verl  # noqa: F401  (loads the plugin)

    def compose(*overrides):
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            return hydra.compose("ppo_trainer", list(overrides))

    return compose


@pytest.fixture(scope="session")
def recipe_with(compose):
    """A recipe with plain `key=value` flags. Composing takes most of a second, so each recipe is composed once."""
    from omegaconf import OmegaConf

    composed = functools.cache(lambda recipe: pickle.dumps(compose(f"+recipe={recipe}")))

    def recipe_with(recipe, *flags):
        config = pickle.loads(composed(recipe))
        OmegaConf.set_struct(config, False)
        config.merge_with_dotlist([flag.lstrip("+") for flag in flags])
        OmegaConf.set_struct(config, True)
        return config

    return recipe_with
