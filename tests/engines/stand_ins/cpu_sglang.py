"""TEST ONLY. Lets SGLang's own engine run on the CPU, with its attention in plain torch.

Import it before SGLang, and in no process that vLLM or Megatron uses: it makes absent packages seem present.
"""

import importlib.machinery
import importlib.util
import multiprocessing
import os
import pickle
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
sys.modules["vllm"] = None  # as where verl is installed for SGLang

# These decide as they load whether triton and torchvision exist, and must learn the truth.
import pybase64  # noqa: E402
import torch._dynamo  # noqa: E402
import torch._inductor.runtime.triton_compat  # noqa: E402, F401
import transformers.modeling_utils  # noqa: E402
import transformers.processing_utils  # noqa: E402
import verl.trainer.ppo.v1  # noqa: E402
import verl.workers.engine  # noqa: E402, F401


class _Hollow(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(name=f"{self.__name__}.{name}")


class _HollowPackages:
    """SGLang imports these, but a text model on a CPU calls nothing of theirs."""

    NAMES = ("IPython", "sgl_kernel", "soundfile", "torchvision")

    def find_spec(self, name, *_):
        is_ours = name.partition(".")[0] in self.NAMES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


def _supply_imports():
    transformers.utils.is_torchvision_available()  # which remembers its answer
    sys.meta_path.append(_HollowPackages())
    # SGLang has a hollow triton of its own, for Macs. Importing it by name would import SGLang first.
    file = Path(importlib.util.find_spec("sglang").origin).with_name("_triton_stub.py")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(triton := importlib.util.module_from_spec(spec))
    triton.install()
    # SGLang registers image processors with classes that transformers disables without torchvision.
    disabled = transformers.utils.import_utils.DummyObject
    disabled.__getattribute__ = lambda cls, name: (
        MagicMock() if name == "register" else type.__getattribute__(cls, name)
    )


def _by_value(value, output_str=False):
    """SGLang sends a CUDA handle for each weight."""
    return pybase64.b64encode(pickle.dumps(value)).decode() if output_str else pickle.dumps(value)


def _adapt_engine():
    from sglang.srt.entrypoints import engine
    from sglang.srt.utils import MultiprocessingSerializer

    MultiprocessingSerializer.serialize = staticmethod(_by_value)
    # A spawned scheduler would lack all of this, and take half a minute to import SGLang.
    engine.mp = multiprocessing.get_context("fork")


_supply_imports()
_adapt_engine()
