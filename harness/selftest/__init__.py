"""`slipstream selftest`: tries every node on this machine's own device."""
