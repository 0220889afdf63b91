"""The corrector on FLUX.2 klein 4B, whose Apache 2.0 license allows commercial use."""
