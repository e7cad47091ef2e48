# Overlay: train with Megatron. Setting actor.strategy alone would leave FSDP's config classes in place.
defaults:
  - override /model_engine: megatron
  - _self_
