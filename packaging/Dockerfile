# An image that runs `millrace serve`. From the repository's root:
#
#     docker build -f packaging/Dockerfile -t millrace .
#
# docs/deployment.md says how to run it, and how far it has been checked.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY scripts/install-packages.sh scripts/
RUN scripts/install-packages.sh build package
COPY . .
RUN scripts/build.sh build && cpack --config build/CPackConfig.cmake -G DEB -B /packages

# NVRTC and cuBLASLt. The driver's own library comes from the host, with `docker run --gpus`.
FROM ${BASE} AS nvidia
ARG CUDA_WHEELS="nvidia-cuda-nvrtc==13.0.* nvidia-cublas==13.1.*"
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-pip
RUN set -f && pip install --no-cache-dir --target /wheels ${CUDA_WHEELS}

FROM ${BASE}
# Millrace looks among Python's packages under /usr/local, and needs no Python for that.
COPY --from=nvidia /wheels /usr/local/lib/python3/dist-packages
COPY --from=build /packages/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --no-create-home millrace \
    && install -d -o millrace -g millrace /cache

# Models go into /cache/huggingface, and compiled kernels into /cache/millrace.
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["millrace", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
