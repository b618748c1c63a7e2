"""YAML files to frozen, typed settings."""
