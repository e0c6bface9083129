"""The service that JupyterHub runs: it joins the servers' reports, and carries requests."""
