"""Running models: backends, the native engine, sampling and chat."""
