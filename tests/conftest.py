import functools
import logging
import pickle
import shutil
import subprocess
import threading
from types import SimpleNamespace

import pytest

from support import containers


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
def launched():
    """The config and the summary of a command, once the plugin has applied and checked it as under main_ppo."""
    import hydra
    import verl  # noqa: F401

    from verl_brorl.config.command import Command
    from verl_brorl.config.refusals import check_launch
    from verl_brorl.config.summary import launch_summary

    def launched(*flags, config_name="ppo_trainer"):
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose(config_name, list(flags), return_hydra_config=True)
            command = Command(config)
            command.apply()
            check_launch(config)
            return config, launch_summary(config, command)

    return launched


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


@pytest.fixture(scope="session")
def bubblewrap():
    """Skips only where bubblewrap itself cannot start, so that a fault of our sandbox fails."""
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    trial = subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"bubblewrap cannot start here: {trial.stderr}")


@pytest.fixture(scope="session")
def sandbox_pools():
    return {}


def _contain(monkeypatch, rules, pools):
    """Until the test ends, the reward chooses its sandbox anew, and starts it under a filter with these rules."""
    from cachetools import cached

    from verl_brorl.rewards.sandbox import jobs, local

    if rules:
        monkeypatch.setattr(local, "subprocess", SimpleNamespace(**vars(subprocess)))
        for name in "run", "Popen":
            start = functools.partial(getattr(subprocess, name), preexec_fn=containers.refusing(rules))
            monkeypatch.setattr(local.subprocess, name, start)
    monkeypatch.setattr(local, "bubblewrap_fault", functools.cache(local.bubblewrap_fault.__wrapped__))
    monkeypatch.setattr(jobs, "_pool", cached(pools, lock=threading.Lock())(local.SandboxPool))
    monkeypatch.setattr(jobs, "_reports", {})


@pytest.fixture(params=["bubblewrap", pytest.param("landlock", marks=pytest.mark.costly)])
def sandbox(request, monkeypatch, sandbox_pools):
    """Each local sandbox. Nothing names Landlock: the reward has to find that it cannot create namespaces."""
    if request.param == "bubblewrap":
        request.getfixturevalue("bubblewrap")
    elif not containers.has_landlock():
        pytest.skip("this kernel has no Landlock")
    rules = containers.NO_NAMESPACES if request.param == "landlock" else []
    _contain(monkeypatch, rules, sandbox_pools.setdefault(request.param, {}))
    return request.param


@pytest.fixture
def without_sandbox(monkeypatch):
    _contain(monkeypatch, containers.NO_NAMESPACES + containers.NO_LANDLOCK, {})
