"""The recording format (docs/recording-format.md), its writer and its reader."""
