"""Receipt schema, signing, policy and the admission decision. No torch."""
