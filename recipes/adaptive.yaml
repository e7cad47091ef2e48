# The method adaptive with ProRL's loss, reward and validation. See docs/methods.md.
defaults:
  - prorl
  - /method_values/adaptive
  - _self_

algorithm:
  filter_groups:
    enable: false                # a group of equal rewards is neither trained on nor replaced

actor_rollout_ref:
  actor:
    optim:
      lr: 1.0e-6                 # verl's default, whatever the batch
  rollout:
    n: 8                         # of a new prompt
