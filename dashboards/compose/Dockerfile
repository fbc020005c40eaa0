# From the root of a checkout: docker build -f dashboards/compose/Dockerfile -t layertap .
FROM python:3.12-slim
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir /source
USER 65534
ENTRYPOINT ["layertap"]
CMD ["collect"]
