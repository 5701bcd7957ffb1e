# Every GPU holds whole models. The fastest, if they fit; the one to use with LoRA.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
