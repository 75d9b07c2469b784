# From the repository's root:  docker build -f deploy/Dockerfile --target trainer .
# The targets are coordinator, rollout, trainer, reward and reward-rules.

# cuda or cpu.
ARG STACK=cuda

FROM ubuntu:24.04 AS os-cpu
RUN --mount=target=/src /src/deploy/prepare-image.sh

# vLLM compiles some of its kernels on first use, so this has nvcc and Python's headers.
# NCCL loads the verbs library and its drivers for InfiniBand and RoCE, and without them uses TCP.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS os-cuda
RUN --mount=target=/src /src/deploy/prepare-image.sh python3-dev libibverbs1 ibverbs-providers

FROM os-cpu AS without-torch
ENV PATH=/opt/quartet/bin:$PATH XDG_CACHE_HOME=/srv/cache PIP_CACHE_DIR=/var/cache/pip
WORKDIR /srv
ENTRYPOINT ["quartet"]

FROM os-${STACK} AS with-torch
ENV PATH=/opt/quartet/bin:$PATH XDG_CACHE_HOME=/srv/cache PIP_CACHE_DIR=/var/cache/pip
# Triton and FlashInfer ignore XDG_CACHE_HOME, and what they compile should outlast a container.
ENV TRITON_HOME=/srv/cache FLASHINFER_WORKSPACE_BASE=/srv/cache
WORKDIR /srv
ENTRYPOINT ["quartet"]

FROM without-torch AS coordinator
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /src/constraints/cpu.txt "/src[rouge,ifeval,tensorboard,wandb,mlflow,s3]"
USER 1000

FROM without-torch AS reward-rules
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /src/constraints/cpu.txt "/src[math,rouge,ifeval]" \
    && /src/deploy/remove-cli-packages.sh
USER 1000

FROM with-torch AS reward
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" "/src[reward,qlora,math,rouge,ifeval]" \
    && /src/deploy/remove-cli-packages.sh
USER 1000

FROM with-torch AS rollout
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" \
    "/src[rollout,qlora$([ "$STACK" = cpu ] || echo ,vllm)]" \
    && /src/deploy/remove-cli-packages.sh
# Without these wheels, FlashInfer downloads and compiles its kernels when vLLM starts.
# The tmpfs keeps the files that this writes as root out of the cache volume.
RUN --mount=type=tmpfs,target=/srv/cache --mount=type=cache,target=/var/cache/pip \
    [ "$STACK" = cpu ] || flashinfer download-kernels
USER 1000

FROM with-torch AS trainer
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" "/src[trainer,qlora]" \
    && /src/deploy/remove-cli-packages.sh
USER 1000
