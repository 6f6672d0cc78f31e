# The agents' programs, at the versions that mea is tested with. No key is ever part of an image.
ARG BASE=mea-base
FROM ${BASE}
RUN if [ "$(node -p 'parseInt(process.versions.node)')" -lt 24 ]; then \
      npm install --global node@24 && npm install --global npm@11; \
    fi
# These packages put their native programs in place with install scripts, which npm wants named.
RUN npm install --global --allow-scripts=@anthropic-ai/claude-code,opencode-ai,openclaw,koffi \
    @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 opencode-ai@1.19.5 openclaw@2026.9.6 \
 && npm cache clean --force
RUN python3 -m venv /opt/hermes \
 && /opt/hermes/bin/pip install --no-cache-dir 'hermes-agent[acp,mcp]==0.19.0' \
 && ln -s /opt/hermes/bin/hermes* /usr/local/bin/
