"""Seeded synthetic products, defects and scenes."""
