# Overlay: run on a machine without a GPU. It needs VERL_PLATFORM=cpu, and changes no hyper-parameter.
# Alone it runs stock verl. See docs/install.md.
actor_rollout_ref:
  model:
    external_lib: verl_brorl.cpu.engine  # registers the engine, and starts gloo in the training workers
    use_remove_padding: false            # without flash-attn, packed attention is quadratic in the micro-batch
    enable_gradient_checkpointing: false # time is scarcer than memory here
  actor:
    strategy: fsdp2                      # fsdp, the default of verl, runs too
    use_torch_compile: false             # it would need a C++ compiler
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: ${brorl.add:${data.max_prompt_length},${data.max_response_length},2048}
    fsdp_config:
      use_torch_compile: false
      dtype: ${actor_rollout_ref.rollout.dtype}  # one flag sets the precision of all models
  ref:
    fsdp_config:
      use_torch_compile: false
      dtype: ${actor_rollout_ref.rollout.dtype}
  rollout:
    name: cpu
    dtype: float32                       # most processors only emulate bfloat16
    tensor_model_parallel_size: 1
    agent:
      num_workers: 1                     # each process costs seconds to start and about 0.5 GB
    checkpoint_engine:                   # carries weights to the separate servers of separate_async
      backend: cpu
      custom_backend_module: verl_brorl.cpu.replica

critic:                                  # only an estimator such as gae starts one
  strategy: fsdp2
  ppo_infer_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}  # verl trains under it too
  model:
    _target_: verl_brorl.cpu.engine.CriticModelConfig  # registers the critic's engine in the training workers
    use_remove_padding: false
    enable_gradient_checkpointing: false
  fsdp:
    use_torch_compile: false
    dtype: ${actor_rollout_ref.rollout.dtype}

data:
  dataloader_num_workers: 0

reward:
  num_workers: 1

transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1

trainer:
  device: cpu
  n_gpus_per_node: 1                     # the number of ranks
  logger: [console]

ray_kwargs:
  ray_init:
    # verl places only on resources called GPU, one a rank, and reserves 3 CPUs beside each
    num_gpus: ${brorl.add:${trainer.n_gpus_per_node},${brorl.multiply:${actor_rollout_ref.rollout.nnodes},${actor_rollout_ref.rollout.n_gpus_per_node}}}
    num_cpus: ${brorl.add:2,${transfer_queue.backend.SimpleStorage.num_data_storage_units},${brorl.multiply:3,${.num_gpus}}}
    include_dashboard: false
    runtime_env:
      env_vars:
        TQ_NUM_THREADS: "1"

hydra:
  callbacks:
    cpu_preflight:                       # refuses what the CPU back end cannot do, before Ray starts
      _target_: verl_brorl.cpu.preflight.CpuPreflight
