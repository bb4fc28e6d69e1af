"""Adding the prototype prior to a third-party encoder and decoder."""
