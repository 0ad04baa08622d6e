# A replica on each of two GPUs, behind one router. docs/scaling.md explains it.
# Usage: LUCEBOX_MODEL=... LUCEBOX_API_KEY=... docker compose --profile haproxy|smg up -d
name: lucebox

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 625s # See replica.env.

x-replica: &replica
  <<: *service
  image: lucebox:cuda
  pull_policy: never
  env_file: replica.env
  environment:
    LUCEBOX_MODEL: ${LUCEBOX_MODEL:?name the model}
    LUCEBOX_API_KEY: ${LUCEBOX_API_KEY:?choose a key}
    HF_TOKEN:
  volumes:
    - models:/models # One replica downloads, and the others wait for its lock.
  networks:
    default:
      aliases: [replicas]

x-router: &router
  <<: *service
  depends_on: [replica0, replica1]
  ports:
    - 127.0.0.1:8080:8080

services:
  replica0:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  replica1:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }

  haproxy:
    <<: *router
    profiles: [haproxy]
    image: docker.io/library/haproxy:2.6
    environment:
      LISTEN: ":8080"
      REPLICAS_DNS: replicas:8080
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

  smg:
    <<: *router
    profiles: [smg]
    build:
      dockerfile: smg.Dockerfile
    command: [--worker-urls, "http://replica0:8080", "http://replica1:8080"]
    environment:
      LUCEBOX_API_KEY: ${LUCEBOX_API_KEY:?choose a key}

volumes:
  models:
