"""What `te-praxis bench` measures. `ops` needs only JAX."""
