# See docs/deployment.md.
services:
  aiogpu:
    build:
      context: .
      args:
        EXTRA: ${AIOGPU_EXTRA:-cu13}
    environment:
      - AIOGPU_TOKEN
      - AIOGPU_DEVICES
    secrets:
      - aiogpu_token
    ports:
      - ${AIOGPU_PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - cache:/var/cache/aiogpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 20s # longer than AIOGPU_DRAIN_TIME

secrets:
  aiogpu_token:
    file: ${AIOGPU_TOKEN_FILE:-/dev/null} # Compose has no optional secrets.

volumes:
  cache:
