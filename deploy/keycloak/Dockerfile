# Built ahead, because `start-dev` rewrites the server's own files and the container is read-only.
FROM quay.io/keycloak/keycloak:26.8.2
ENV KC_DB=dev-file KC_CACHE=local KC_HTTP_ENABLED=true
RUN /opt/keycloak/bin/kc.sh build && mkdir -p /opt/keycloak/data/import
COPY start.sh /start.sh
ENTRYPOINT ["/bin/bash", "/start.sh"]
