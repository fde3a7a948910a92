"""What a plugin is given and what it returns. `convengine.backend` exports the public part."""
