# lucebox on a GPU, with Open WebUI at http://localhost:3000. docs/ollama-api.md explains it.
# Usage: LUCEBOX_MODEL=... LUCEBOX_API_KEY=... docker compose up -d
name: lucebox-open-webui

services:
  lucebox:
    image: lucebox:cuda
    pull_policy: never
    init: true
    restart: unless-stopped
    environment:
      LUCEBOX_MODEL: ${LUCEBOX_MODEL:?name the model}
      LUCEBOX_API_KEY: ${LUCEBOX_API_KEY:?choose a key}
      HF_TOKEN:
    volumes:
      - models:/models
    ports:
      - 127.0.0.1:8080:8080
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  open-webui:
    image: ghcr.io/open-webui/open-webui:v0.12.4
    restart: unless-stopped
    depends_on: [lucebox]
    # Open WebUI reads most of these on its first start, and then keeps what its admin sets.
    environment:
      OLLAMA_BASE_URL: http://lucebox:8080
      OLLAMA_API_CONFIGS: '{"0": {"key": "${LUCEBOX_API_KEY}"}}'
      ENABLE_OPENAI_API: "false" # With both connections, each model is listed twice.
      OPENAI_API_BASE_URL: http://lucebox:8080/v1
      OPENAI_API_KEY: ${LUCEBOX_API_KEY}
      RAG_EMBEDDING_ENGINE: ollama
      RAG_EMBEDDING_MODEL: all-MiniLM-L6-v2
      RAG_EMBEDDING_BATCH_SIZE: "32"
      RAG_OLLAMA_API_KEY: ${LUCEBOX_API_KEY}
      OFFLINE_MODE: "true" # It downloads no model of its own, and checks for no update.
      ENABLE_COMMUNITY_SHARING: "false"
      ENABLE_EVALUATION_ARENA_MODELS: "false"
    volumes:
      - open-webui:/app/backend/data
    ports:
      - 127.0.0.1:3000:8080

volumes:
  models:
  open-webui:
