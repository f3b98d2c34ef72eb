"""The saved format: manifests, parts, and publishing them atomically."""
