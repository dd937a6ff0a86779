"""The user's model, optimizer and data, before any layout or capture."""
