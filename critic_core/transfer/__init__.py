"""The corrector that transfers detail from the reference, without diffusion weights."""
