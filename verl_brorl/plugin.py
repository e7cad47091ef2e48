"""The `verl.plugins` entry point, which every `import verl` loads. It adds names, and changes none of verl's.

Importing verl's trainer or engines here would fix the hardware platform too early, so the recipes import ours lazily.
"""

import logging
import os
from importlib import import_module

# A handler of our own, as verl has. Importing vLLM's server turns the root logger's handlers down to errors only.
_logger, _handler = logging.getLogger("verl_brorl"), logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s:%(asctime)s:%(message)s"))
_logger.addHandler(_handler)
_logger.setLevel(os.getenv("VERL_LOGGING_LEVEL", "INFO"))
_logger.propagate = False

# Importing each registers its names. That holds even if it is the very module that is importing verl right now.
_MODULES = ["verl_brorl.config.recipes", "verl_brorl.config.spelling", "verl_brorl.training.registry"]
# Never detected: the head node of a GPU cluster has no GPU either.
if os.getenv("VERL_PLATFORM", "").strip().lower() == "cpu":
    _MODULES.insert(0, "verl_brorl.cpu.platform")

try:
    for _module in _MODULES:
        import_module(_module)
except Exception:
    # verl would hide this at DEBUG level.
    logging.getLogger(__name__).exception("verl_brorl failed to load")
    raise
