"""Plain data: column types, single values, schemas, bins, layouts and expressions."""
