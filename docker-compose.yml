# Two seawall instances in front of the sample shop. Its passwords are for trying it out.
#
#   docker compose up --wait        the shop at localhost:8080 and 8081, dashboards at 9180 and 9181 (token: demo)
#   docker compose run --rm load    the hot-key test
#   docker compose down --volumes

x-image: &image
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database postgres://postgres:shop@postgres/shop?sslmode=disable

x-checks: &checks
  interval: 2s
  timeout: 3s
  retries: 3
  start_period: 2m

x-seawall: &seawall
  <<: *image
  environment:
    DATABASE_URL: *database
    SEAWALL_ADMIN_TOKEN: ${SEAWALL_ADMIN_TOKEN:-demo}
  volumes:
    - ./config/compose.toml:/etc/seawall/seawall.toml:ro
  # Longer than limits.drain_timeout.
  stop_grace_period: 30s
  depends_on:
    api: { condition: service_healthy }
    redis: { condition: service_healthy }
  healthcheck:
    <<: *checks
    # The image has no curl.
    test: [CMD, bash, -c, 'exec 3<>/dev/tcp/127.0.0.1/9180 && printf "GET /readyz HTTP/1.0\r\n\r\n" >&3 && grep -q "^ready" <&3']

services:
  postgres:
    image: postgres:15-bookworm
    # With a cap on the WAL that a slot may keep, the slot is durable, and a change of leader keeps the cache.
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=2GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: shop
    healthcheck:
      <<: *checks
      # Over TCP, since the server that sets up the database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]

  redis:
    image: redis:7-bookworm
    command: [redis-server, --save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, ping]

  api:
    <<: *image
    command: [demo, api, --listen, "0.0.0.0:3000", --database-url, *database]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *checks
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/3000"]

  seawall-1:
    <<: *seawall
    hostname: seawall-1
    ports: ["127.0.0.1:${PORT_1:-8080}:8080", "127.0.0.1:${ADMIN_PORT_1:-9180}:9180"]

  seawall-2:
    <<: *seawall
    hostname: seawall-2
    ports: ["127.0.0.1:${PORT_2:-8081}:8080", "127.0.0.1:${ADMIN_PORT_2:-9181}:9180"]

  load:
    <<: *image
    profiles: [load]
    command: [load, hot-key, --url, "http://seawall-1:8080", --origin, "http://api:3000"]
    depends_on:
      seawall-1: { condition: service_healthy }
