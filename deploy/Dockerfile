# From the repository's root:  docker build -f deploy/Dockerfile --target trainer .
# The targets are coordinator, rollout, trainer, reward and reward-rules.

# cuda or cpu.
ARG STACK=cuda

FROM ubuntu:24.04 AS os-cpu
RUN --mount=target=/src /src/deploy/prepare-image.sh

# vLLM compiles some of its kernels on first use, so this has nvcc and Python's headers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS os-cuda
RUN --mount=target=/src /src/deploy/prepare-image.sh python3-dev

FROM os-cpu AS without-torch
ENV PATH=/opt/quartet/bin:$PATH XDG_CACHE_HOME=/srv/cache PIP_CACHE_DIR=/var/cache/pip
WORKDIR /srv
ENTRYPOINT ["quartet"]

FROM os-${STACK} AS with-torch
ENV PATH=/opt/quartet/bin:$PATH XDG_CACHE_HOME=/srv/cache PIP_CACHE_DIR=/var/cache/pip
WORKDIR /srv
ENTRYPOINT ["quartet"]

FROM without-torch AS coordinator
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /src/constraints/cpu.txt "/src[rouge,ifeval,tensorboard,wandb]"
USER 1000

FROM without-torch AS reward-rules
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /src/constraints/cpu.txt "/src[math,rouge,ifeval]"
USER 1000

FROM with-torch AS reward
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" "/src[reward,qlora,math,rouge,ifeval]"
USER 1000

FROM with-torch AS rollout
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" \
    "/src[rollout,qlora$([ "$STACK" = cpu ] || echo ,vllm)]"
USER 1000

FROM with-torch AS trainer
ARG STACK PIP_EXTRA_INDEX_URL
RUN --mount=target=/src --mount=type=cache,target=/var/cache/pip \
    pip install --constraint "/src/constraints/$STACK.txt" "/src[trainer,qlora]"
USER 1000
