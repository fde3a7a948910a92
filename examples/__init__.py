"""Programs that use convengine."""
