# The agent runs in users' images, and needs a glibc as new as the one that it was built on: 2.28.
FROM almalinux:8 AS build
RUN dnf install --assumeyes gcc && dnf clean all
COPY --from=rust:1.95 /usr/local/rustup/toolchains /toolchains
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY python python
RUN PATH="$(echo /toolchains/*/bin):$PATH" cargo build --locked --release --package remuster

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/remuster /usr/local/bin/remuster
USER 65532:65532
ENTRYPOINT ["remuster"]
