# The targets are `cpu`, the default, and `cuda`.
# The base is any Debian or Ubuntu with Python 3.11 or newer in its packages.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
# This image supplies only nvcc. Its glibc must be no newer than the base's.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:12.8.1-devel-ubuntu22.04

FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev make python3-venv
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY engine_c /source/engine_c
COPY share /source/share
COPY lucebox /source/lucebox
RUN python3 -m venv /opt/lucebox && /opt/lucebox/bin/pip install --no-cache-dir /source

FROM ${CUDA_IMAGE} AS kernels
ARG CUDA_ARCHS="75 80 86 89 90 120"
COPY engine_c /source
RUN make -j"$(nproc)" -f /source/cuda/Makefile library OUT=/kernels ARCHS="$CUDA_ARCHS"

FROM base AS server
COPY --from=build /opt/lucebox /opt/lucebox
COPY docker/entrypoint.sh /opt/lucebox/bin/entrypoint
RUN useradd --uid 10001 --create-home lucebox && install -d -o lucebox /models
ENV PATH=/opt/lucebox/bin:$PATH \
    LUCEBOX_IN_IMAGE=1 \
    LUCEBOX_MODELS=/models \
    LUCEBOX_CACHE_DIR=/models/.lucebox/cache \
    HF_HOME=/tmp/huggingface
USER 10001
VOLUME /models
EXPOSE 8080
# Healthy means ready: /health answers 503 while the model downloads or loads.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["entrypoint"]
CMD ["serve"]

# The CUDA runtime is linked in, and NVIDIA's container toolkit brings the driver.
FROM server AS cuda
COPY --from=kernels /kernels/liblucebox_cuda.so /opt/lucebox/lib/
ENV LUCEBOX_CUDA_LIBRARY=/opt/lucebox/lib/liblucebox_cuda.so \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM server AS cpu
