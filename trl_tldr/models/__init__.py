"""Loading, roles, the shared-prompt forward pass and sampling."""
