# From the repository's root:
#   docker build -f deploy/Dockerfile -t warmslot .
#   docker build -f deploy/Dockerfile -t warmslot:cuda --build-arg BACKEND=cuda .
#
# llama-server is compiled for the processor of the machine that builds the image.
# Ubuntu drops a package's old versions from its archive, so none is pinned.
# hadolint global ignore=DL3008
ARG BACKEND=cpu

FROM ubuntu:24.04 AS cpu-tools
FROM ubuntu:24.04 AS cpu-runtime
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cuda-tools
FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04 AS cuda-runtime

FROM ${BACKEND}-tools AS build
ARG BACKEND
# No GPU is visible during a build, so the architectures are named.
ARG CUDAARCHS="75;80;86;89;90;120"
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates cmake git python3-venv
COPY scripts/build_llamacpp.sh /source/scripts/
# RDMA would link a library that only the build stage may have.
RUN /source/scripts/build_llamacpp.sh --backend "$BACKEND" --prefix /opt/llama -- -DGGML_RPC_RDMA=OFF
COPY requirements/run.txt /source/requirements/
RUN python3 -m venv /opt/warmslot && /opt/warmslot/bin/pip install --no-cache-dir -r /source/requirements/run.txt
COPY pyproject.toml README.md LICENSE /source/
COPY proxy /source/proxy
COPY plugins /source/plugins
RUN /opt/warmslot/bin/pip install --no-cache-dir "/source[kubernetes,heic,shared]"

FROM ${BACKEND}-runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /data warmslot
COPY --from=build /opt/llama/bin/ /usr/local/bin/
COPY --from=build /opt/warmslot /opt/warmslot
ENV PATH="/opt/warmslot/bin:$PATH" WARMSLOT_HOME=/data HF_HOME=/data/huggingface
USER 10001
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["warmslot", "serve", "--listen", "0.0.0.0:8080"]
