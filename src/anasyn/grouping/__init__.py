"""Which classes share a decoder, and which decoders compete."""
