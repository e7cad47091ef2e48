# Both methods together. This is our extension: no paper has tested it.
defaults:
  - brorl
  - _self_

brorl:
  expert:
    key: target                  # the column that `verl-brorl prepare` writes
    share: 0.125                 # the weight of RL-PLUS's one expert among 8

algorithm:
  adv_estimator: exploration     # RL-PLUS paper
