FROM docker.io/library/python:3.11-slim-bookworm
RUN pip install --no-cache-dir smg==1.13.0
COPY smg.sh /usr/local/bin/
USER 10001
ENTRYPOINT ["smg.sh", "--host", "0.0.0.0"]
