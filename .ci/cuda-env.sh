# Source this to build the `cuda` and `nccl` features on a Linux machine that has no GPU:
#     . .ci/cuda-env.sh && cargo build --release --features cuda
# The first use installs CUDA 13.0 (needs micromamba) and NCCL 2.28 (needs pip) under $CUDA_HOME.

export CUDA_HOME=${CUDA_HOME:-$HOME/.cache/cuda-13.0}
# As in .cargo/config.toml, for programs outside the checkout: later GPUs run the code for 8.0.
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-80}

if [ ! -x "$CUDA_HOME/bin/nvcc" ]; then
  micromamba create -y -q -p "$CUDA_HOME" -c conda-forge cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-dev_linux-64 \
    cuda-nvvm-impl cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev cuda-cuobjdump
fi
if [ ! -e "$CUDA_HOME/lib/libnccl.so" ]; then
  python3 -m pip install -q --no-deps --target "$CUDA_HOME/wheels" 'nvidia-nccl-cu13==2.28.*' &&
    ln -s "$CUDA_HOME/wheels/nvidia/nccl/lib/libnccl.so.2" "$CUDA_HOME/lib/libnccl.so"
fi

install -m 755 -C "$(dirname "${BASH_SOURCE[0]}")/nvcc-quick" "$CUDA_HOME/bin/nvcc-quick"
export PATH=$CUDA_HOME/bin:$PATH NVCC=$CUDA_HOME/bin/nvcc-quick CUDAFORGE_THREADS=$(nproc)
