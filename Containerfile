# docs/containers.md tells how to build and run this image.

# Both must be Debian 13. A build image that has no cargo gets one from rustup.
ARG BASE_IMAGE=debian:trixie-slim
ARG BUILD_IMAGE=${BASE_IMAGE}


FROM ${BUILD_IMAGE} AS toolchain
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev rustup \
 && rm -rf /var/lib/apt/lists/*


FROM toolchain AS build
ARG RUST_VERSION=1.95.0
# A cargo profile: release or dev.
ARG PROFILE=release
ARG CARGO_OPTIONS=
# A toolchain, a registry and a target directory may be mounted at /opt/rust, in CARGO_HOME
# and at /src/target.
ARG CARGO_HOME=/root/.cargo
ENV PATH=/opt/rust/bin:${PATH}
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
RUN { cargo --version 2>/dev/null \
      || { rustup set profile minimal && rustup default "$RUST_VERSION"; }; } \
 && cargo build --locked --profile "$PROFILE" $CARGO_OPTIONS \
 && install --strip "target/$(echo "$PROFILE" | sed 's/^dev$/debug/')/vmrunner" /vmrunner
COPY LICENSE-MIT ./
COPY packaging/print-copyright packaging/
RUN packaging/print-copyright >/copyright


FROM ${BASE_IMAGE} AS packages
COPY scripts/image-packages /tmp/
RUN /tmp/image-packages && rm /tmp/image-packages


FROM packages AS certificates
COPY scripts/image-certificates /tmp/
RUN /tmp/image-certificates


FROM packages
COPY --from=certificates /usr/share/OVMF/OVMF_VARS*.ms.fd /usr/share/OVMF/
COPY --from=build /vmrunner /usr/local/bin/vmrunner
COPY --from=build /copyright /usr/share/doc/vmrunner/copyright
ARG VERSION=0.1.0
ARG REVISION=unknown
LABEL org.opencontainers.image.title="vmrunner" \
      org.opencontainers.image.description="Runs one QEMU virtual machine from a spec" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
# A cached download would only double what the container writes, and go with it.
ENV VMRUNNER_CACHE_DIR=off
ENTRYPOINT ["/usr/local/bin/vmrunner"]
CMD []
