"""A recipe's memory and hours, and the overrides that fit it into a device."""
