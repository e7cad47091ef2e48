"""The platform that `VERL_PLATFORM=cpu` selects."""

import os
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from verl.plugin.platform import PlatformBase, PlatformRegistry

# Below this size, threads spend longer waiting for each other than they save.
_PARAMETERS_WORTH_THREADS = 10_000_000


def share_cores(model: torch.nn.Module, processes: int) -> None:
    """Sets torch's threads to this process's share of the cores, unless the model is tiny. Ray would give it one."""
    if sum(parameter.numel() for parameter in model.parameters()) >= _PARAMETERS_WORTH_THREADS:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // processes))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _process_memory_bytes(*args: Any) -> int:
    return psutil.Process().memory_info().rss


class _DeviceId(str):
    """verl uses a device's id both as a device, in `tensor.to(id)`, and as a number, in `f"cpu:{id}"`."""

    def __format__(self, spec: str) -> str:
        return "0"


# torch.cpu, with the calls that verl expects of an accelerator's module.
_DEVICE_MODULE = SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__}
    | dict.fromkeys(["memory_allocated", "memory_reserved"], _process_memory_bytes)
    | dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], _process_memory_bytes)
    | {
        "current_device": lambda: torch.device("cpu"),
        "empty_cache": _do_nothing,
        "get_device_name": lambda *args: "CPU",
        "get_rng_state": torch.get_rng_state,
        "mem_get_info": lambda *args: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        "set_rng_state": torch.set_rng_state,
    }
)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "generic"
    device_module = _DEVICE_MODULE

    set_device = synchronize = empty_cache = set_allocator_settings = _do_nothing
    profiler_start = profiler_stop = cudart = _do_nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return _DeviceId("cpu")

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self) -> str:
        # verl counts no other resource when it checks that the ranks fit.
        return "GPU"

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()
