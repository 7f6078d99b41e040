# cp env.example .env, fill it in, then: docker compose up --build -d
name: gpusched

x-settings: &settings
  GPUSCHED_DATABASE_URL: postgresql://gpusched:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/gpusched
  GPUSCHED_BROKER_URL: redis://redis:6379/0
  GPUSCHED_STORAGE_URL: /var/lib/gpusched-artifacts
  GPUSCHED_LOG_JSON: "true"

x-process: &process
  image: localhost/gpusched
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 1g
  environment: *settings
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: gpusched
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gpusched]
      interval: 5s

  redis:
    image: redis:7
    restart: unless-stopped
    # A job sent with send_task is only here until a worker stores it.
    command: [redis-server, --appendonly, "yes"]
    volumes: ["broker:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  migrate:
    <<: *process
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *process
    command: [worker]
    env_file: .env
    volumes: ["artifacts:/var/lib/gpusched-artifacts"]
    deploy: {replicas: 2}
    stop_grace_period: 5m
    healthcheck:
      test: [CMD-SHELL, 'find "$$GPUSCHED_HOME/worker.alive" -mmin -2 | grep -q .']
      start_period: 30s

  beat:
    <<: *process
    command: [beat]
    env_file: .env

  flower:
    <<: *process
    command: [flower, --address=0.0.0.0, --port=5555]
    environment:
      GPUSCHED_BROKER_URL: redis://redis:6379/0
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?set it in deploy/.env, as user:password}
    ports: ["127.0.0.1:5555:5555"]

  web:
    <<: *process
    command: [web, --address=0.0.0.0, --port=8265]
    env_file: .env
    environment:
      <<: *settings
      GPUSCHED_WEB_BASIC_AUTH: ${GPUSCHED_WEB_BASIC_AUTH:?set it in deploy/.env, as user:password}
    volumes: ["artifacts:/var/lib/gpusched-artifacts"]
    ports: ["127.0.0.1:8265:8265"]

volumes:
  database:
  broker:
  artifacts:
