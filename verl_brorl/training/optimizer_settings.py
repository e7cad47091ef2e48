"""Keeps the configured learning rate across a resume. A checkpoint's optimiser state would bring the old one back."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR

# The rest of an optimiser's parameter group is state, such as fused Adam's count of steps.
_SETTINGS = ("lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps", "momentum")
# A group's rate before the schedule scales it, under FSDP and under Megatron.
_PEAK_RATES = ("initial_lr", "max_lr", "lr")

GroupSettings = list[dict[str, Any]]


def group_settings(optimizer: Any) -> GroupSettings:
    groups = getattr(optimizer, "param_groups", ())
    return [{name: group[name] for name in _SETTINGS if name in group} for group in groups]


def peak_rate(optimizer: Any) -> float | None:
    return next((group[name] for group in group_settings(optimizer) for name in _PEAK_RATES if name in group), None)


def restore_settings(engine: Any, configured: GroupSettings, updates: int) -> tuple[float | None, float | None]:
    """Returns the peak learning rate that was loaded, and the one that now applies."""
    loaded = peak_rate(engine.optimizer)
    apply_settings(engine.optimizer, engine.lr_scheduler, configured, updates)
    return loaded, peak_rate(engine.optimizer)


def apply_settings(optimizer: Any, scheduler: Any, configured: GroupSettings, updates: int) -> None:
    """Puts the schedule where it is after `updates` steps. An unknown scheduler keeps the loaded settings."""
    is_megatrons = getattr(scheduler, "override_opt_param_scheduler", False)
    if not (is_megatrons or isinstance(scheduler, LambdaLR)):
        return
    for group, settings in zip(optimizer.param_groups, configured, strict=True):
        group.update(settings)
    if is_megatrons:
        # verl does not load this scheduler's state, so it would warm up again.
        scheduler.step(updates - scheduler.num_steps)
    else:
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
