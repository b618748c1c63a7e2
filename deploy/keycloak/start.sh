set -eu
KC_BOOTSTRAP_ADMIN_PASSWORD=$(</run/secrets/keycloak/admin-password)
DEMO_PASSWORD=$(</run/secrets/keycloak/demo-password)
export KC_BOOTSTRAP_ADMIN_USERNAME=admin KC_BOOTSTRAP_ADMIN_PASSWORD DEMO_PASSWORD
exec /opt/keycloak/bin/kc.sh start --optimized --import-realm
