"""OpenTelemetry: set up by the standard variables, and silent without them."""
