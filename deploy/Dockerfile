# One image for the scheduler, the workers and the client. From the root of a checkout:
#   docker build -f deploy/Dockerfile --target cpu -t coltile:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t coltile:cuda .

# XGBoost has no wheel for CUDA 13 under its own name before Python 3.12.
FROM python:3.12-slim-bookworm AS base
# LightGBM's wheel uses the system's OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
# Numba cannot write its cache beside the code, which belongs to root. What `coltile compile` puts there serves
# the model of processor that builds the image: on another, a container compiles for itself.
ENV NUMBA_CACHE_DIR=/home/coltile/.cache/numba \
    PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 coltile && install -d -o coltile -g coltile /data
COPY deploy/dask.yaml /etc/dask/coltile.yaml
COPY . /opt/coltile
WORKDIR /data
CMD ["coltile", "--help"]

# CUDA's libraries and headers come as wheels, and the NVIDIA container runtime brings the driver.
FROM base AS cuda
ARG CUDA=cuda13
ARG EXTRAS=s3
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --no-cache-dir "/opt/coltile[${CUDA},${EXTRAS}]"
USER 1000
RUN coltile compile

FROM base AS cpu
ARG EXTRAS=s3
RUN pip install --no-cache-dir "/opt/coltile[${EXTRAS}]"
USER 1000
RUN coltile compile
