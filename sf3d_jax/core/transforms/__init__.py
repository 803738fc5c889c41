"""Program transformations that improve speed and preserve results."""
