#!/bin/bash
# A SLURM job on one or more machines. Pre-empted or out of time, it saves, queues again and resumes.
#
#   sbatch slurm.sh --config_file zero2.yaml -m trl_tldr run pythia-6.9b
#
# Its arguments go to `accelerate launch`. Submit it with your environment active, from a folder that all machines share.
#SBATCH --job-name=trl_tldr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning before the time limit. It and the launcher's wait must outlast a step and a save.
#SBATCH --signal=B:USR1@600
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

processes=$((SLURM_NTASKS * ${SLURM_GPUS_ON_NODE:-1}))
first_machine=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))

# On SIGTERM, training ends its step and saves. `scancel` sends it to the tasks, and not to this script.
is_out_of_time=false
trap 'is_out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM

# Each task is one machine's launcher, and only it knows its rank.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_PROCID" "$@"' launcher \
    --num_machines "$SLURM_NTASKS" --num_processes "$processes" \
    --main_process_ip "$first_machine" --main_process_port "$port" "$@" &
tasks=$!
while kill -0 "$tasks" 2>/dev/null; do wait "$tasks"; done  # a signal cuts `wait` short
wait "$tasks"
status=$?

# Once it has saved, it need not sit out a pre-emption's grace time. A job that failed or was cancelled stays so.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $status != 0 && $job == *JobState=RUNNING* && ($is_out_of_time == true || $job == *PreemptTime=[0-9]*) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
