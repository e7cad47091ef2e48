# Ours: a large N only for prompts that a small one fails, and an expert, if there is one, only where the policy fails.
# No paper has tested it. See docs/methods.md.
brorl:
  method: adaptive
  grow:
    max_n: 512                   # BroRL's N
    train_rows: 2                # our study chose this and the default budget; see benchmarks/README.md
  expert:                        # these apply once you set brorl.expert.key
    when: unsolved               # as in HPT
    ratio: supervised            # as in HPT: unlike MIS, it learns tokens that the model finds very unlikely

algorithm:
  adv_estimator: maxrl           # MaxRL: a rare success counts as much as a common one

trainer:
  v1:
    sampler:
      max_off_policy_strategy: wait  # the async modes would drop the oldest groups, most often the large retries
