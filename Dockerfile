FROM rust:1.100-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out && strip /out/bin/seawall

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/seawall /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV SEAWALL_CONFIG=/etc/seawall/seawall.toml
EXPOSE 8080 9180
ENTRYPOINT ["seawall"]
CMD ["run"]
