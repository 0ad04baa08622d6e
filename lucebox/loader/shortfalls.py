"""Warns where a loaded model has less than was asked for, or will be slower than expected."""

from lucebox.console import warn
from lucebox.loader.plan import MemoryPlan
from lucebox.settings import Settings


def warn_of_shortfalls(
    settings: Settings, plan: MemoryPlan, unpinned_bytes: int, had_gpus: bool
) -> None:
    context = plan.limits.context
    if settings.max_ctx and context < settings.max_ctx:
        warn(
            f"the configured context of {settings.max_ctx} no longer fits, so it is "
            f"{context}: free some memory, or run `lucebox configure --overwrite`"
        )
    if had_gpus and not plan.on_gpu:
        warn(f"RUNNING ON THE CPU INSTEAD, which is far slower: {plan.reason}")
    elif plan.on_gpu and plan.uses_cpu and "cpu" not in settings.devices:
        cpu_layers = sum(len(part.layers) for part in plan.parts if not part.on_gpu)
        warn(
            f"{cpu_layers} of {sum(plan.split)} layers run on the CPU, which is far slower: "
            "a smaller model or a smaller GGUF file may fit on the GPU"
        )
    if plan.offloaded_bytes and settings.expert_cache != "auto":
        asked = min(settings.expert_cache, plan.footprint.most_cache)
        # Each device's share was rounded down.
        if plan.expert_cache + len(plan.parts) < asked:
            warn(
                f"the expert cache is cut to {plan.expert_cache / 1e9:.2f} GB, "
                f"which is what fits beside a context of {context}"
            )
        if 0 < asked < plan.footprint.least_cache:
            warn(
                f"an expert cache of {asked} bytes cannot hold one layer's experts, so it is "
                f"raised to {plan.expert_cache / 1e9:.2f} GB: give a size such as 4GB"
            )
    if unpinned_bytes:
        warn(
            f"the system would not pin {unpinned_bytes / 1e9:.2f} GB of the experts, so every step "
            "is slower. Free some RAM. Under WSL, which pins only a part of it, give WSL more"
        )
