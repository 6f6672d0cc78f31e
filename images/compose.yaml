# A Ray cluster for mea on one Docker host: a head, where you run mea, and workers. See docs/cluster.md.
name: mea

x-node: &node
  image: ${MEA_IMAGE:-mea-ray}
  pull_policy: never # `mea image build ray` makes it.
  init: true
  restart: unless-stopped
  shm_size: 512m # Ray's object store takes 256 MB of it.
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
    MEA_HOME: /home/mea/state
  # The sandbox is made of user namespaces and mounts inside them. Docker's system call filter and AppArmor profile
  # forbid both, and its masks over /proc forbid mounting a new one. It needs no capability, and no root.
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges:true
    - seccomp=unconfined
    - apparmor=unconfined
    - systempaths=unconfined

services:
  head:
    <<: *node
    command: [mea, node, --cpus, "0"]
    # No port is published: whoever has the token and can reach Ray can run anything on every node.
    volumes:
      - state:/home/mea # The project, and the ledger that `mea resume` goes on from.

  worker:
    <<: *node
    command: [mea, node, --join, "head:6379"]
    depends_on: [head]
    deploy:
      replicas: ${MEA_WORKERS:-2}
    volumes:
      - /home/mea # Its own cache. Overlay snapshots can't be made on a container's root file system.

volumes:
  state:
