# Build with `make image`; docs/clusters.md lists the arguments.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm
# cpu or cuda
ARG FLAVOR=cpu


FROM ${BASE_IMAGE} AS dependencies
ARG FLAVOR
ARG EXTRAS=""
ARG TORCH_INDEX_URL=""
WORKDIR /build
COPY pyproject.toml constraints.txt docker/install-dependencies.sh docker/vllm-constraints.txt ./
# A pip.conf given as a secret can name a private index and its password, and reaches no layer.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf sh install-dependencies.sh


FROM ${BASE_IMAGE} AS wheel
COPY . /source
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    python3 -m venv /tmp/venv && /tmp/venv/bin/pip wheel --no-deps --wheel-dir /wheel /source


FROM ${BASE_IMAGE} AS cpu


# PyTorch's wheels bring the CUDA libraries and the node brings the driver, so no CUDA base is needed.
FROM ${BASE_IMAGE} AS cuda
# Triton and vLLM compile code at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver under /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES stays unset: with it, a step that asked for
# no GPU would see all of the node's.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# FlashInfer's sampler, which `vllm serve` takes by default, compiles with nvcc, and the image has none.
ENV VLLM_USE_FLASHINFER_SAMPLER=0


FROM ${FLAVOR}
LABEL org.opencontainers.image.title="Drillyard" org.opencontainers.image.licenses="MIT"
# Kubeflow's launcher stages artifacts in /gcs, /minio and /s3, which older back ends do not mount.
# Group 0 can write too, for clusters that assign their own user id.
RUN useradd --uid 10001 --gid 0 --no-create-home --home-dir /home/drillyard drillyard \
    && install --directory --owner 10001 --group 0 --mode 775 /home/drillyard /gcs /minio /s3
COPY --from=dependencies /opt/venv /opt/venv
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    /opt/venv/bin/pip install --no-cache-dir --no-index --no-deps /wheel/*.whl && /opt/venv/bin/pip check
# PyTorch looks up the user's name, and fails for an id that /etc/passwd lacks unless USER is set.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/drillyard \
    USER=drillyard \
    PYTHONUNBUFFERED=1 \
    GIT_PYTHON_REFRESH=quiet
# Attestations record it.
ARG DRILLYARD_COMMIT=""
ENV DRILLYARD_COMMIT=$DRILLYARD_COMMIT
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 10001
WORKDIR /home/drillyard
ENTRYPOINT ["drillyard"]
CMD ["--help"]
