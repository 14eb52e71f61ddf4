"""The options: their schema, presets, parsing, and loading the plug-ins that they name."""
