# DeepSpeed ZeRO-2, as in the paper: gradients and optimizer state are divided among the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard  # on several machines, each starts its own processes
