"""What runs and checks ops: the registry, scopes, the report and the test oracle."""
