# BroRL (arXiv 2510.01180): hundreds of rollouts a prompt. As in the paper, +method=brorl also multiplies the command's
# learning rate by sqrt(new N / old N). See docs/methods.md.
brorl:
  method: brorl

actor_rollout_ref:
  rollout:
    n: ${brorl.n}
