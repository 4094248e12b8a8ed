# A coordinator and two worker hosts: docker compose -f docker/compose.yaml up --build
# docs/operating.md lists the variables.
name: fusefleet

x-host: &host
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true  # reaps the ranks of a fleet whose launcher was killed
  restart: unless-stopped
  shm_size: 1gb  # ranks on one host talk through it, and Docker's own 64 MB holds only twelve
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:  # every host must see these under the same paths
    - home:/var/lib/fusefleet
    - cache:/var/cache/fusefleet
    - ${FUSEFLEET_DATA:-data}:/srv/data:ro

x-worker: &worker
  <<: *host
  entrypoint: [worker-host]
  command: []

services:
  coordinator:
    <<: *host
    hostname: coordinator  # the name by which mpiexec has its ranks call it back
    command: [serve, --home, /var/lib/fusefleet, --host, 0.0.0.0, --port, "8470", --data-root, /srv/data,
              --config, /etc/fusefleet.yaml]
    configs: [{source: launchers, target: /etc/fusefleet.yaml}]
    environment:
      FUSEFLEET_TOKEN: ${FUSEFLEET_TOKEN:-}  # if empty, one is made and kept in the home
    ports: ["127.0.0.1:8470:8470"]
    depends_on:
      worker1: {condition: service_healthy}
      worker2: {condition: service_healthy}

  # Ranks pin their threads, so hosts on one machine need CPUs of their own.
  worker1:
    <<: *worker
    hostname: worker1
    cpuset: ${WORKER1_CPUS:-0}
    healthcheck: {test: [CMD, ssh, worker1, "true"], interval: 15s}

  worker2:
    <<: *worker
    hostname: worker2
    cpuset: ${WORKER2_CPUS:-1}
    healthcheck: {test: [CMD, ssh, worker2, "true"], interval: 15s}

configs:
  launchers:  # named mpirun, it takes every job that names no other
    content: |
      launchers:
        mpirun:
          kind: mpirun
          hosts: [worker1, worker2]
          cores: ${WORKER_CORES:-1}
          environment: {UCX_TLS: "tcp,self"}  # containers share a kernel, and must not try to share memory too

volumes:
  home:
  cache:
  data:
