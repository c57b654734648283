#!/usr/bin/env bash
# Installs pipetune and s5cmd on an x86-64 node that has the NVIDIA driver, CUDA and the EFA software,
# as the Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) has. It can be run again.
#
#   sudo launch/aws/setup-node.sh [--prefix /opt/pipetune] [--flash-attn]
set -euo pipefail

S5CMD_URL=https://github.com/peak/s5cmd/releases/download/v2.3.0/s5cmd_2.3.0_Linux-64bit.tar.gz
S5CMD_SHA256=de0fdbfa3aceae55e069ba81a0fc17b2026567637603734a387b2fca06c299b4
FLASH_ATTN=flash-attn==2.8.3.post2 # it builds as C++17, which torch allows up to 2.13

fail() {
    echo "error: $*" >&2
    exit 2
}

prefix=/opt/pipetune
flash_attn=false
while (($#)); do
    case $1 in
        --prefix) prefix=${2:?--prefix needs a folder} && shift ;;
        --flash-attn) flash_attn=true ;;
        --no-flash-attn) flash_attn=false ;;
        *) fail "unknown argument $1. The options are --prefix FOLDER and --flash-attn." ;;
    esac
    shift
done

checkout=$(realpath "$(dirname "$0")/../..")
python=${PYTHON:-python3}
[[ -f $checkout/constraints.txt ]] || fail "run this script from a checkout of pipetune."
[[ $(uname -m) == x86_64 ]] || fail "this script is for x86-64 nodes."
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "set PYTHON to Python 3.11 or newer."
nvidia-smi --list-gpus || fail "no GPU answers. Use an image with the NVIDIA driver."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# pdsh is for `deepspeed --hostfile`; Triton builds its launchers with the C compiler and Python's headers.
apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --quiet --yes \
    build-essential curl pdsh python3-dev python3-venv

"$python" -m venv "$prefix"

curl --fail --silent --show-error --location --retry 5 --output "$scratch/s5cmd.tar.gz" "$S5CMD_URL"
echo "$S5CMD_SHA256  $scratch/s5cmd.tar.gz" | sha256sum --check --status ||
    fail "$S5CMD_URL does not match its checksum."
tar --extract --gzip --no-same-owner --file "$scratch/s5cmd.tar.gz" --directory "$prefix/bin" s5cmd

pip_install() {
    "$prefix/bin/pip" install --constraint "$checkout/constraints.txt" "$@"
}
pip_install torch # first, because DeepSpeed's build looks for it
"$prefix/bin/python" -c 'import torch; torch.ones(1, device="cuda").add_(1).item()' ||
    fail "torch cannot use these GPUs. PyPI's build needs driver 580 or newer, and a Turing GPU or a newer one."
# From a copy, so that the build leaves none of root's files in the checkout.
mkdir "$scratch/source"
tar --create --directory "$checkout" --exclude './.*' . | tar --extract --directory "$scratch/source"
pip_install "$scratch/source[gpu]"

if $flash_attn; then
    # It is compiled unless its makers have a wheel for this torch, and needs the CUDA that torch was built with.
    cuda=$("$prefix/bin/python" -c 'import torch; print(torch.version.cuda)')
    export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda-$cuda}
    [[ -x $CUDA_HOME/bin/nvcc ]] || fail "flash-attn needs CUDA $cuda. Set CUDA_HOME, or remove --flash-attn."
    pip_install ninja packaging setuptools wheel
    PATH=$prefix/bin:$CUDA_HOME/bin:$PATH pip_install --no-build-isolation "$FLASH_ATTN"
    "$prefix/bin/python" -c 'import flash_attn'
fi

install --mode 644 "$checkout/launch/aws/efa.sh" "$prefix/efa.sh"
if ! /opt/amazon/efa/bin/fi_info -p efa -t FI_EP_RDM >/dev/null 2>&1; then
    echo "warning: no EFA device answers, so NCCL would use TCP between nodes. One node needs none." >&2
fi
echo "Done. In the shell that starts jobs: source $prefix/bin/activate && source $prefix/efa.sh"
