# Runs before the other services: checks the settings of .env, and makes the secrets that are missing.
# Each volume is mounted only by the services that need it, so its files are readable by any user there.
set -eu
umask 022

refuse() {
  echo "$1" >&2
  exit 1
}

if [ -n "$PUBLIC_ORIGIN" ]; then
  echo "$PUBLIC_ORIGIN" | grep -Eqx 'https://[A-Za-z0-9.-]+' ||
    refuse "PUBLIC_ORIGIN must be like https://mcp.example.com, with no port, path or final slash."
elif [ "$PUBLISH_ON" != 127.0.0.1 ]; then
  refuse "PUBLISH_ON needs PUBLIC_ORIGIN, such as https://mcp.example.com."
fi

for file in /run/secrets/gateway/secret /run/secrets/redis/password /run/secrets/grafana/password \
  /run/secrets/keycloak/admin-password /run/secrets/keycloak/demo-password; do
  [ -s "$file" ] || od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n' >"$file"
done
echo "requirepass $(cat /run/secrets/redis/password)" >/run/secrets/redis/password.conf
