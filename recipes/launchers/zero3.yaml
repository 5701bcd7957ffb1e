# DeepSpeed ZeRO-3: the trained weights are divided too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard  # on several machines, each starts its own processes
