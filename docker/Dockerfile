# From the top of the repository: docker build -f docker/Dockerfile -t fusefleet .

FROM python:3.11-slim-bookworm AS build
ENV UV_PROJECT_ENVIRONMENT=/opt/fusefleet UV_PYTHON=python3 UV_PYTHON_DOWNLOADS=never
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv
WORKDIR /opt/source
# The locked dependencies come first, so that a change to the source does not fetch them again.
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project
COPY . ./
RUN /opt/uv/bin/uv build --out-dir /opt/dist \
 && /opt/uv/bin/uv pip install --python /opt/fusefleet/bin/python /opt/dist/*.whl

FROM python:3.11-slim-bookworm
# mpiexec reaches worker hosts by ssh. The package's host keys go, or every copy of the image would share them.
RUN apt-get update \
 && apt-get install -y --no-install-recommends openssh-client openssh-server \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && useradd --uid 10001 --password '*' --home-dir /var/lib/fusefleet fusefleet \
 && install -d -m 700 -o fusefleet -g fusefleet /var/lib/fusefleet /var/cache/fusefleet \
 && mkdir /srv/data
COPY --from=build /opt/fusefleet /opt/fusefleet
COPY docker/ssh.conf /etc/ssh/ssh_config.d/fusefleet.conf
COPY docker/worker-host /opt/fusefleet/bin/worker-host
ENV PATH=/opt/fusefleet/bin:$PATH FUSEFLEET_CACHE=/var/cache/fusefleet HF_HOME=/var/cache/fusefleet/huggingface
USER 10001
VOLUME ["/var/lib/fusefleet", "/var/cache/fusefleet"]
EXPOSE 8470
HEALTHCHECK --interval=15s --start-period=30s \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["fusefleet"]
CMD ["serve", "--home", "/var/lib/fusefleet", "--host", "0.0.0.0", "--port", "8470", "--data-root", "/srv/data"]
