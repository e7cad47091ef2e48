# The trainer, the rollout manager and the brorl: defaults. It changes no hyper-parameter. See docs/settings.md.
brorl:
  method: null                 # +method sets it. A launch is refused if that method's estimator, loss or N is replaced
  n: 512                       # the N of +method=brorl, which is the paper's
  mode: sync                   # or colocate_async, separate_async
  rehearse: false              # run this command in miniature on the CPU, print what the real one needs, and exit
  seed: null                   # one number for the data's order, sampling and the draw of rows, also after a resume
  modules: []                  # Python modules that add methods of your own; see docs/contributing.md
  plan: default                # how many rollouts and experts a prompt gets
  choice: default              # which prompts of the data are sampled
  train_fraction: 1.0          # share of the sampled rows that is trained on
  share_prompts: false         # compute a group's prompt once in training, and not once for each row
  right_at: 1.0                # a response is right if its acc, or else its score, is at least this
  cut_off_is_wrong: false      # in training, a response that the length limit ends earns nothing
  unconfined_code: false       # let verl's own scorers run a model's text outside a sandbox
  max_idle_steps: 20           # the run stops after this many steps in a row with nothing to learn from
  save_every_min: 30           # also save by the clock, and at the end. null: only as trainer.save_freq says
  reference_reset_every: null  # steps
  rollout:
    max_in_flight: null        # null: from max_num_seqs and the number of replicas
    retries: 2                 # of each failed request
    reward_timeout_s: 120      # from the start of the call, not of its wait in a queue
    reward_concurrency: null   # reward calls at once in the whole run, as a judge may demand
    reward_retries: 2          # of a reward call that raises, with a growing wait
    max_lost_share: 0.25       # the run stops when a step loses more of its rows
    max_prompts_factor: 20     # dynamic sampling gives up after this many batches of prompts in one step
    silence_timeout_s: 14400   # the run stops when no rollout and no stage has ended for this long
  grow:                        # a prompt with no right rollout comes back in the next step, as a retry
    max_n: null                # the most rollouts that a prompt gets, with its retries; null: no growth
    factor: 8                  # a retry multiplies its prompt's rollouts by at most this
    budget: 0.25               # a step's rollouts for retries, as a multiple of train_batch_size x rollout.n
    train_rows: null           # this many right and this many wrong rows of a group are trained on; null: all
  expert:
    key: null                  # dataset column: text, a list of messages, or null in a row
    log_probs_key: null        # a teacher's per-token log-probabilities; null: (p_old + 1) / 2
    own: false                 # a prompt's own earlier success is its trace, if the data has none
    use: whole                 # or prefix: a failed group's next rollouts continue the first part of the trace
    when: always               # or unsolved: only after a first round with no right rollout
    per_prompt: 1              # they replace rollouts, but under unsolved they are added
    share: null                # the experts' fraction of the group's weight; null: as any other row
    gamma: 0.5                 # RL-PLUS paper: the exploration weight is (1 - p)^gamma
    ratio: mis                 # or supervised. Ablations: old_policy, teacher, oracle, luffy
    divide_by_std: false       # the RL-PLUS paper divides advantages by the group's deviation; its code does not
  revisit:                     # skipping prompts by their history
    solved: 1.0                # after z visits in a row that were all right, a prompt is drawn with a chance of solved^z
    unsolved: 1.0              # the same for visits that were all wrong
    floor: 0.05                # and never with less than this
  record:                      # each training problem's history
    start_from: null           # a folder of `verl-brorl evaluate`, or another run's global_step_N
    max_kept_mb: 500           # the memory for rare successes. Beyond it the oldest go
  length_term:
    weight: 0.0                # off. The ProRL v2 blog gives the form, but no weights
    eta_min: 0.0               # guess: the term of a response at the length limit
    eta_max: 1.0               # guess: the term of an empty response
    steps_on: 100              # ProRL v2 blog
    steps_off: 500             # ProRL v2 blog

trainer:
  v1:
    trainer_mode: ${brorl.trainer:${brorl.mode}}

actor_rollout_ref:
  rollout:
    agent:
      agent_loop_manager_class: verl_brorl.rollout.LargeNRolloutManager

transfer_queue:
  backend:
    SimpleStorage:
      # Room for all that dynamic sampling may start, and for validation
      total_storage_size: ${brorl.queue_capacity:${data.train_batch_size},${actor_rollout_ref.rollout.n},${brorl.rollout.max_prompts_factor},${actor_rollout_ref.rollout.val_kwargs.n},${brorl.grow.max_n}}

hydra:
  callbacks:
    brorl_preflight:           # applies a method, and refuses what cannot work, before Ray starts
      _target_: verl_brorl.config.preflight.Preflight
    brorl_preemption:          # on SIGTERM or SIGUSR1, has the trainer save and stop
      _target_: verl_brorl.config.preemption.Preemption
    brorl_rehearsal:           # does nothing without brorl.rehearse
      _target_: verl_brorl.rehearsal.Rehearsal
