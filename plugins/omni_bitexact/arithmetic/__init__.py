"""The arithmetic of docs/bit-exact-definition.md. Stored digests depend on every step of it, so it never changes."""
