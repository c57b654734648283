# shellcheck shell=bash
# NCCL over EFA. Source this where you start the job: pipetune and Slurm pass the variables on to every rank.
# For libfabric 1.18 and aws-ofi-nccl 1.7 or newer, which need no FI_EFA_USE_DEVICE_RDMA, FI_EFA_FORK_SAFE or NCCL_PROTO.

# NCCL finds the plug-in on the library path. The EFA installer's folders differ between systems and versions.
for efa_folder in /opt/amazon/efa/lib{,64} /opt/amazon/ofi-nccl/lib{,64,/x86_64-linux-gnu}; do
    if [[ -d $efa_folder && :${LD_LIBRARY_PATH:-}: != *:$efa_folder:* ]]; then
        export LD_LIBRARY_PATH=$efa_folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    fi
done
unset efa_folder

export FI_PROVIDER=${FI_PROVIDER:-efa}
# With huge pages, starting a child process such as s5cmd or a tokenising worker can fail for lack of memory.
export FI_EFA_USE_HUGE_PAGE=${FI_EFA_USE_HUGE_PAGE:-0}
# With INFO, each rank's log says "Selected provider is efa" when EFA is in use.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
