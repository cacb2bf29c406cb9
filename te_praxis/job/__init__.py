"""What the commands add around Paxml's trainer. None of it is public API."""
