"""Ways to reweight a belief by an observation."""
