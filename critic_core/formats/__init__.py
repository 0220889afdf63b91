"""Image file formats: decoding, encoding, color spaces and metadata."""
