"""A user's server on a Hub: it reports to the service, and acts on the replies."""
