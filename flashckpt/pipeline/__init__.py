"""The one engine that takes a snapshot from copied to stored, for `Checkpointer` and `async_save`."""
