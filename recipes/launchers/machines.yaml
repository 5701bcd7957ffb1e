# DDP on two machines of 8 GPUs, which must share the run folder. Start it on each, with its own `--machine_rank`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # on all machines together
main_process_port: 29500  # of the machine with rank 0, which `--main_process_ip` names
