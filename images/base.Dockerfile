# A toolchain for most checks: git, Python, Node and a C compiler. BASE is any image of the Debian family.
ARG BASE=node:24-bookworm-slim
FROM ${BASE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates curl g++ git make python-is-python3 python3-dev python3-pip python3-venv \
    $(command -v npm >/dev/null || echo nodejs npm) \
 && rm -rf /var/lib/apt/lists/*
