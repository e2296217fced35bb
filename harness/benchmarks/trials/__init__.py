"""The trial tables, and the script that fits Speed Up's priors on them."""
