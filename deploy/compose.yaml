# A scheduler and two CPU workers on one host. With your files in the folder $COLTILE_INPUT:
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm coltile build /input /data/store --scheduler scheduler:8786
name: coltile

x-node: &node
  image: coltile:cpu
  init: true
  networks: [cluster]
  # The client and the workers must see the same files at the same paths.
  volumes:
    - data:/data
    - ${COLTILE_INPUT:?set it to the absolute path of the folder with your files}:/input:ro

services:
  scheduler:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command: [dask, scheduler]
    restart: unless-stopped

  worker:
    <<: *node
    pull_policy: never
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "2", --memory-limit, 4GiB]
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 2

  coltile:
    <<: *node
    pull_policy: never
    entrypoint: [coltile]
    depends_on: [worker]
    profiles: [client]

networks:
  # Whoever reaches the scheduler can run any code, so no port is published and no route leads out.
  cluster:
    internal: true

volumes:
  data:
