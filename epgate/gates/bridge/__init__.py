"""Gates for what lies between a receive buffer and the expert GEMMs. A feature of the same name turns each on."""
