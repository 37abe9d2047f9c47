# Two domains that are each other's peers, for trying fedrelay out:
#
#   docker compose up --build --detach
#   echo hello | docker compose exec -T a fedrelay send b.example inbox
#   docker compose exec b fedrelay fetch inbox --follow --max 1
#
# They share one volume, keys included, and their APIs have no TLS.
name: fedrelay

x-relay: &relay
  build: .
  volumes: ["relays:/var/lib/fedrelay"]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-serving: &serving
  <<: *relay
  restart: unless-stopped
  depends_on:
    pair: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:7400/readyz"]
    interval: 5s

services:
  pair:
    <<: *relay
    entrypoint: [sh, /usr/local/share/fedrelay/pair]
    command: [":7443", ":7400", "a:7443", ":7443", ":7400", "b:7443"]
  a:
    <<: *serving
    environment: {FEDRELAY_DIR: /var/lib/fedrelay/a}
    ports: ["127.0.0.1:7400:7400"]
  b:
    <<: *serving
    environment: {FEDRELAY_DIR: /var/lib/fedrelay/b}
    ports: ["127.0.0.1:7401:7400"]

volumes:
  relays:
