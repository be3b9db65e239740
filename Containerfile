# The command with CUDA. docs/reference.md says how to build and run it.
ARG CUDA=13.0.2

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
COPY --from=rust:1.95-slim /usr/local/cargo /usr/local/cargo
COPY --from=rust:1.95-slim /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists
WORKDIR /source
COPY . .
RUN cargo build --release --locked --features cuda

# This image has cuBLAS, cuRAND, NVRTC and NCCL. The driver's own library comes from the host.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists
COPY --from=build /source/target/release/candle-zero /usr/local/bin/
ENV HOME=/work
WORKDIR /work
ENTRYPOINT ["candle-zero"]
