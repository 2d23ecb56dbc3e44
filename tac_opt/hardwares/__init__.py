"""What each device can run, why not, and at what price. Profiles are TOML data."""
