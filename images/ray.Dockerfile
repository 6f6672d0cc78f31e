# A node of a Ray cluster. `mea image build ray` puts the installed mea in the context, since a node's must match.
ARG BASE=mea-base
FROM ${BASE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends bubblewrap \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home mea
COPY mea /tmp/mea
RUN python3 -m venv /opt/mea \
 && /opt/mea/bin/pip install --no-cache-dir /tmp/mea \
 && ln -s /opt/mea/bin/mea /opt/mea/bin/ray /usr/local/bin/ \
 && rm -rf /tmp/mea
ENV RAY_USAGE_STATS_ENABLED=0
USER mea
WORKDIR /home/mea
