#!/usr/bin/env bash
# One Slurm task for each GPU. Submit it from a shell in which pipetune's environment and efa.sh are active:
#
#   sbatch --nodes 4 launch/aws/train.sbatch OUTPUT_DIR --config 70b-4-nodes train_file=FILE aws_output_bucket=s3://...
#
# Half an hour before its time limit the job saves, stops and queues itself again. Slurm requeues it when a node fails.
# After a spot notice or a fault it requeues itself, PIPETUNE_MAX_RESTARTS times (5) at most.
#
#SBATCH --job-name=pipetune
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

STOPPED=75

if [[ ${1:--} == -* || $1 == *=* ]]; then
    echo "error: the first argument is the run's folder: sbatch train.sbatch OUTPUT_DIR key=value ..." >&2
    exit 2
fi
max_restarts=${PIPETUNE_MAX_RESTARTS:-5}
if [[ ! $max_restarts =~ ^(0|[1-9][0-9]*)$ ]]; then
    echo "error: PIPETUNE_MAX_RESTARTS is '$max_restarts'. Set it to a whole number, or unset it." >&2
    exit 2
fi
output_dir=$1
shift
settings=("output_dir=$output_dir" "$@")

# A line for each time that the job has requeued itself: the attempt's number, the reason, and whether training had begun.
# SLURM_RESTART_COUNT would not do as the bound, because it also counts time limits.
record=${SLURM_SUBMIT_DIR:-$PWD}/slurm-$SLURM_JOB_ID.restarts
attempt=${SLURM_RESTART_COUNT:-0}

# resume=null or a named checkpoint holds until training has begun once. After that it would undo the work since.
phase=starting
if ((attempt)) && ! grep -qs "^$((attempt - 1)) .* starting$" "$record"; then
    phase=training
    settings+=(resume=auto)
fi
chosen_start() { cat "${output_dir/#\~\//$HOME/}/.history.json" 2>/dev/null; } # rewritten when such a run begins
start_before=$(chosen_start)

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p) || exit
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}

out_of_time=false
# This script runs on the first node, where rank 0 hears the request.
trap 'out_of_time=true; pipetune stop "$output_dir"' USR1

# shellcheck disable=SC2016  # each task has its own values
srun --cpu-bind=none --distribution=block bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS CROSS_RANK=$SLURM_NODEID
    export LOCAL_RANK=$SLURM_LOCALID LOCAL_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    exec python -P -u -m pipetune.trainer_pipe "$@"' pipetune "${settings[@]}" &
ranks=$!

wait "$ranks"
status=$?
if $out_of_time; then
    wait "$ranks" # the signal ended the first wait
    status=$?
fi

case $status in
0 | 2 | 126 | 127 | 130) exit "$status" ;; # finished, a mistake, no Python, or interrupted
"$STOPPED")
    if $out_of_time; then
        reason=time-limit
    elif srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 python -P -m pipetune.launch.control.spot_notice; then
        exit "$status" # every node is there and has no notice, so the user asked for this stop
    else
        reason=spot-notice
    fi
    ;;
*) reason=fault ;;
esac

# scancel may end the ranks before it ends this script, and a requeue would undo it.
if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == @(CANCELLED|COMPLETING) ]]; then
    exit "$status"
fi
restarts=$(grep -csv " time-limit " "$record")
if [[ $reason != time-limit ]] && ((${restarts:-0} >= max_restarts)); then
    echo "The job is not requeued after this $reason: it has had $max_restarts restarts (PIPETUNE_MAX_RESTARTS)." >&2
    exit "$status"
fi
[[ $(chosen_start) == "$start_before" ]] || phase=training
if ! echo "$attempt $reason $phase" >>"$record" && [[ $reason != time-limit ]]; then
    echo "The job is not requeued, because it cannot count its restarts. Submit it from a writable folder." >&2
    exit "$status"
fi
echo "Requeueing the job ($reason)." >&2
scontrol requeue "$SLURM_JOB_ID"
exit "$status"
