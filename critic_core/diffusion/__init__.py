"""Code that the Kontext and klein correctors share."""
