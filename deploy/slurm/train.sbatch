#!/usr/bin/env bash
#SBATCH --job-name=quartet
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:TERM@600
#
# sbatch deploy/slurm/train.sbatch CONFIG [KEY=VALUE ...]
#
# The first TRAINER_NODES nodes train. The others sample, with a replica on each GPU but one, which
# is the reward service's. Submit from a folder that all nodes share, with `quartet` on PATH.
# QUARTET_INTERFACE names the network interface for NCCL and gloo, such as ib0.
# QUARTET_SERVE_OPTIONS is added to every service's command, such as --trust-remote-code.
# --exclusive gives the job all of a node's CPUs, but only --mem=0 gives it all of the memory.
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=${TRAINER_NODES:-$((${#nodes[@]} / 2))}
gpus=$SLURM_GPUS_ON_NODE
read -ra options <<<"${QUARTET_SERVE_OPTIONS:-}"
if ((trainers < 1 || trainers >= ${#nodes[@]})); then
    echo "error: the trainer and rollout each need a node; see --nodes and TRAINER_NODES" >&2
    exit 2
fi

export QUARTET_CERTS=$PWD/.quartet-certs-$SLURM_JOB_ID
export QUARTET_GPU_CLAIMS=/tmp/quartet-gpus-$SLURM_JOB_ID
# Signals are ignored from the first one on, since a second would cut the clean-up short.
# shellcheck disable=SC2046
trap 'trap "" USR1 TERM; kill $(jobs -p) 2>/dev/null || true; rm -r "$QUARTET_CERTS"' EXIT
quartet certs "$QUARTET_CERTS" >/dev/null

trap 'trap "" USR1; echo "error: a service refused to start, for the reason above" >&2; exit 2' USR1

# Starts a service, and again whenever it dies. Status 2 is a bad command: at the first start it
# ends the job, which would otherwise hold its nodes while the run waited for that service.
on() {
    (
        trap 'kill $!; exit' TERM
        for ((starts = 1; ; starts++)); do
            srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
                --nodelist="$1" "${@:2}" ${options[@]+"${options[@]}"} &
            wait $! || (($? != 2)) || break
            sleep 2
        done
        if ((starts == 1)); then kill -USR1 $$; fi
    ) &
}

for rank in $(seq 0 $((trainers - 1))); do
    on "${nodes[rank]}" env RANK="$rank" WORLD_SIZE="$trainers" MASTER_ADDR="${nodes[0]}" \
        quartet serve trainer --listen 0.0.0.0:7102 --ranks "$gpus" --root "$PWD" \
        ${QUARTET_INTERFACE:+--interface "$QUARTET_INTERFACE"} \
        ${QUARTET_LOSS:+--function "$QUARTET_LOSS"}
done

last=${nodes[-1]}
on "$last" quartet serve reward --listen 0.0.0.0:7103 ${QUARTET_FUNCTION:+--function "$QUARTET_FUNCTION"}

replicas=
for node in "${nodes[@]:trainers}"; do
    count=$gpus
    if [[ $node == "$last" ]] && ((gpus > 1)); then count=$((gpus - 1)); fi
    for port in $(seq 7111 $((7110 + count))); do
        on "$node" quartet serve rollout --listen "0.0.0.0:$port" \
            ${QUARTET_INTERFACE:+--interface "$QUARTET_INTERFACE"}
        replicas+="'$node:$port',"
    done
done

quartet train "$1" \
    "services={trainer='${nodes[0]}:7102', rollout=[$replicas], reward=['$last:7103'], wait=600}" "${@:2}" &
# Before the time limit, the run is told to save. The signal also ends the first wait.
run=$!
trap 'kill $run' TERM
wait $run || wait $run
