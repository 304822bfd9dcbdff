# From the checkout's root, with docker, podman or buildah:
#   docker build -f deploy/Dockerfile --target agent -t warpwatch-agent .
#   docker build -f deploy/Dockerfile --target collector -t warpwatch-collector .

# It needs Python 3.10 or later with venv, and apt or a C compiler.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS base
RUN python3 -m venv /opt/warpwatch
ENV PATH=/opt/warpwatch/bin:$PATH
ENTRYPOINT ["warpwatch"]

FROM base AS build
RUN command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
COPY . /source
# The probe is optional for pip, so its absence would go unnoticed.
RUN pip install --no-cache-dir build && python -m build --outdir /dist /source \
    && python -m zipfile --list /dist/*.whl | grep libwarpwatch_probe.so \
    && cp /source/constraints.txt /dist

# As root, to name and capture other users' processes. NVIDIA's container toolkit brings the driver.
# Run it with --pid=host, and with the capabilities in the chart's values.yaml.
FROM base AS agent
# With `RUN --mount` in place of this copy, buildah 1.28 would take an older wheel's layer from its cache.
COPY --from=build /dist /dist
# Python's own images hold no bytecode, and the agent's root is read-only.
RUN pip install --no-cache-dir --constraint /dist/constraints.txt "$(echo /dist/*.whl)[cuda]" \
    && python -m compileall -q -x 'site-packages|/tests?/' "$(python -c 'import os; print(os.path.dirname(os.__file__))')"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["agent"]

FROM base AS collector
COPY --from=build /dist /dist
RUN pip install --no-cache-dir --constraint /dist/constraints.txt "$(echo /dist/*.whl)[collector]" \
    && useradd --uid 7470 --user-group --home-dir /data warpwatch \
    && install -d -m 700 -o warpwatch -g warpwatch /data /data/install \
    && install -m 644 /dist/*.tar.gz /data/install
USER 7470
ENV WARPWATCH_DATA=/data WARPWATCH_GRPC=0.0.0.0:7470 WARPWATCH_HTTP=0.0.0.0:7480
VOLUME /data
EXPOSE 7470 7480
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7480/healthz')"]
CMD ["collector"]
