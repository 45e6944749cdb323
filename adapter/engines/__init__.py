"""The engines and their implementations. The core reaches them only through the registry."""
